//! Errors in OpenAI's shape.

use axum::Json;
use axum::extract::rejection::BytesRejection;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use tandem_coordinator::RequestError;

use super::MAX_BODY_BYTES;
use crate::Error;

pub struct Failure {
    status: StatusCode,
    code: &'static str,
    message: String,
    parameter: Option<String>,
}

impl Failure {
    pub fn new(status: StatusCode, code: &'static str, message: impl Into<String>) -> Self {
        Self { status, code, message: message.into(), parameter: None }
    }

    pub fn body(&self) -> Value {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        json!({"error": {"message": self.message, "type": kind, "param": self.parameter, "code": self.code}})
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
            Error::Cluster(RequestError::Unavailable(_)) => (StatusCode::SERVICE_UNAVAILABLE, "unavailable"),
            Error::Cluster(RequestError::Failed(_)) => {
                (StatusCode::INTERNAL_SERVER_ERROR, "generation_failed")
            }
        };
        let message = error.to_string();
        let parameter = if let Error::Invalid { parameter, .. } = error { Some(parameter) } else { None };
        Self { status, code, message, parameter }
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
        (self.status, Json(self.body())).into_response()
    }
}
