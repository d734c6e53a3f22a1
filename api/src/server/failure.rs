//! Errors, in the shape of each protocol.

use axum::Json;
use axum::body::Body;
use axum::extract::Request;
use axum::extract::rejection::BytesRejection;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use tandem_coordinator::RequestError;
use tandem_proto::inference::{CONTEXT_TOKENS, PARAMETER, PROMPT_TOKENS};
use tonic::Code;

use super::{MAX_BODY_BYTES, anthropic};
use crate::Error;

#[derive(Clone, Copy)]
pub enum Protocol {
    OpenAi,
    Anthropic,
    Grpc,
}

pub struct Failure {
    status: StatusCode,
    code: &'static str,
    message: String,
    /// What the generation call said, if the failure is its.
    cause: Option<Error>,
}

impl Protocol {
    pub fn of(request: &Request) -> Self {
        let headers = request.headers();
        if headers.get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc")) {
            Self::Grpc
        } else if headers.contains_key("anthropic-version")
            || request.uri().path().starts_with(anthropic::MESSAGES)
        {
            Self::Anthropic
        } else {
            Self::OpenAi
        }
    }
}

impl Failure {
    pub fn new(status: StatusCode, code: &'static str, message: impl Into<String>) -> Self {
        Self { status, code, message: message.into(), cause: None }
    }

    pub fn respond(self, protocol: Protocol) -> Response {
        match protocol {
            Protocol::OpenAi => (self.status, Json(self.openai())).into_response(),
            Protocol::Anthropic => (self.status, Json(self.anthropic())).into_response(),
            Protocol::Grpc => self.grpc().into_http::<Body>(),
        }
    }

    fn parameter(&self) -> Option<&str> {
        if let Some(Error::Invalid { parameter, .. }) = &self.cause { Some(parameter) } else { None }
    }

    pub fn openai(&self) -> Value {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        json!({"error": {"message": self.message, "type": kind, "param": self.parameter(), "code": self.code}})
    }

    pub fn anthropic(&self) -> Value {
        let kind = match self.status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::FORBIDDEN => "permission_error",
            StatusCode::NOT_FOUND => "not_found_error",
            StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            StatusCode::SERVICE_UNAVAILABLE => "overloaded_error",
            status if status.is_server_error() => "api_error",
            _ => "invalid_request_error",
        };
        let message = match self.cause {
            // Clients know these words, and shorten the conversation.
            Some(Error::Cluster(RequestError::TooLong { prompt, context })) => {
                &format!("prompt is too long: {prompt} tokens > {} maximum", context.saturating_sub(1))
            }
            _ => &self.message,
        };
        json!({"type": "error", "error": {"type": kind, "message": message}})
    }

    pub fn grpc(&self) -> tonic::Status {
        let code = match self.status {
            StatusCode::BAD_REQUEST => Code::InvalidArgument,
            StatusCode::UNAUTHORIZED => Code::Unauthenticated,
            StatusCode::FORBIDDEN => Code::PermissionDenied,
            StatusCode::NOT_FOUND | StatusCode::METHOD_NOT_ALLOWED => Code::Unimplemented,
            StatusCode::TOO_MANY_REQUESTS => Code::ResourceExhausted,
            StatusCode::SERVICE_UNAVAILABLE => Code::Unavailable,
            _ => Code::Internal,
        };
        let mut trailers = tonic::metadata::MetadataMap::new();
        if let Some(Error::Cluster(RequestError::TooLong { prompt, context })) = self.cause {
            trailers.insert(PROMPT_TOKENS, prompt.into());
            trailers.insert(CONTEXT_TOKENS, context.into());
            return tonic::Status::with_metadata(Code::OutOfRange, &self.message, trailers);
        }
        if let Some(parameter) = self.parameter().and_then(|name| name.parse().ok()) {
            trailers.insert(PARAMETER, parameter);
        }
        tonic::Status::with_metadata(code, &self.message, trailers)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let (status, code) = match &error {
            Error::Invalid { .. } | Error::Cluster(RequestError::Invalid(_)) => {
                (StatusCode::BAD_REQUEST, "invalid_value")
            }
            Error::Cluster(RequestError::TooLong { .. }) => {
                (StatusCode::BAD_REQUEST, "context_length_exceeded")
            }
            Error::Cluster(RequestError::Busy(_)) => (StatusCode::TOO_MANY_REQUESTS, "rate_limit_exceeded"),
            Error::Cluster(RequestError::Unavailable(_)) | Error::ShuttingDown => {
                (StatusCode::SERVICE_UNAVAILABLE, "unavailable")
            }
            Error::Cluster(RequestError::Failed(_)) => {
                (StatusCode::INTERNAL_SERVER_ERROR, "generation_failed")
            }
        };
        Self { status, code, message: error.to_string(), cause: Some(error) }
    }
}

impl From<BytesRejection> for Failure {
    fn from(rejection: BytesRejection) -> Self {
        match rejection.status() {
            status @ StatusCode::PAYLOAD_TOO_LARGE => {
                Self::new(status, "body_too_large", format!("the body is over {} MiB", MAX_BODY_BYTES >> 20))
            }
            status => Self::new(status, "invalid_body", rejection.body_text()),
        }
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        self.respond(Protocol::OpenAi)
    }
}
