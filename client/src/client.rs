use std::time::Duration;

use tandem_proto::inference::inference_client::InferenceClient;
use tandem_proto::inference::{GenerateRequest, IncidentsRequest, StatusRequest, TokenizeRequest};
use tokio::time::Instant;
use tonic::metadata::AsciiMetadataValue;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint};
use tonic::{Request, Response};

use crate::{Answer, ChatRequest, Error, Incidents, Options, Prompt, Status, TokenizePrompt};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// A stream may be silent while a long prompt is read, so only pings can tell that the server is gone.
const PING_INTERVAL: Duration = Duration::from_secs(30);
/// The scores of 262,144 tokens with 20 alternatives each take about 64 MiB.
const MAX_MESSAGE_BYTES: usize = 256 << 20;
/// gRPC's header for a deadline cannot say much more than this.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

/// How to reach a server. See [`Client::builder`].
pub struct Builder {
    address: String,
    api_key: Option<String>,
    authority: Option<Certificate>,
}

/// A connection to a server, which is made again if it breaks. Clones share it.
#[derive(Clone)]
pub struct Client {
    service: InferenceClient<Channel>,
    authorization: Option<AsciiMetadataValue>,
    timeout: Option<Duration>,
}

/// When a call must have ended.
#[derive(Clone, Copy)]
pub(crate) struct Deadline(Option<Instant>);

impl Builder {
    /// The key that the server was given by `--api-key`.
    pub fn api_key(self, key: impl Into<String>) -> Self {
        Self { api_key: Some(key.into()), ..self }
    }

    /// Trusts only this certificate authority, in PEM, in place of the system's.
    pub fn ca_certificate(self, pem: impl AsRef<[u8]>) -> Self {
        Self { authority: Some(Certificate::from_pem(pem)), ..self }
    }

    /// Connects, with TLS if the address starts with `https://`.
    pub async fn connect(self) -> Result<Client, Error> {
        self.try_connect().await.map_err(|error| {
            // The outer errors say only "transport error".
            let cause =
                std::iter::successors(Some(&*error as &dyn std::error::Error), |error| error.source());
            Error::Connect {
                address: self.address,
                cause: cause.last().map(|cause| cause.to_string()).unwrap_or_default(),
            }
        })
    }

    async fn try_connect(&self) -> Result<Client, Box<dyn std::error::Error + Send + Sync>> {
        let endpoint = Endpoint::from_shared(self.address.clone())?
            .connect_timeout(CONNECT_TIMEOUT)
            .http2_keep_alive_interval(PING_INTERVAL);
        let endpoint = match (endpoint.uri().scheme_str(), self.authority.clone()) {
            (Some("https"), Some(authority)) => {
                endpoint.tls_config(ClientTlsConfig::new().ca_certificate(authority))?
            }
            (Some("https"), None) => endpoint.tls_config(ClientTlsConfig::new().with_native_roots())?,
            (Some("http"), None) => endpoint,
            (Some("http"), Some(_)) => return Err("a certificate authority needs an https:// address".into()),
            _ => return Err("the address must start with http:// or https://".into()),
        };
        let authorization =
            self.api_key.as_ref().map(|key| format!("Bearer {key}").parse::<AsciiMetadataValue>());
        let mut authorization =
            authorization.transpose().map_err(|_| "an API key must be printable ASCII")?;
        authorization.iter_mut().for_each(|value| value.set_sensitive(true));
        let service =
            InferenceClient::new(endpoint.connect().await?).max_decoding_message_size(MAX_MESSAGE_BYTES);
        Ok(Client { service, authorization, timeout: None })
    }
}

impl Client {
    /// For the server at an address such as `http://127.0.0.1:8080`.
    pub fn builder(address: impl Into<String>) -> Builder {
        Builder { address: address.into(), api_key: None, authority: None }
    }

    /// A client on the same connection, each of whose calls has this long up to the end of its stream.
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout.min(LONGEST_TIMEOUT)), ..self.clone() }
    }

    /// Continues a `&str`, in which control tokens are parsed, or a `Vec<u32>` of token ids.
    pub async fn generate(&self, prompt: impl Into<Prompt>, options: Options) -> Result<Answer, Error> {
        let (request, deadline) =
            self.request(GenerateRequest { prompt: Some(prompt.into()), options: Some(options) });
        Ok(Answer::new(deadline.call(self.service.clone().generate(request)).await?, deadline))
    }

    /// Answers messages, through the model's chat template.
    pub async fn chat(&self, request: ChatRequest) -> Result<Answer, Error> {
        let (request, deadline) = self.request(request);
        Ok(Answer::new(deadline.call(self.service.clone().chat(request)).await?, deadline))
    }

    /// The token ids that the model would get for a `&str` or a [`ChatRequest`].
    pub async fn tokenize(&self, prompt: impl Into<TokenizePrompt>) -> Result<Vec<u32>, Error> {
        let (request, deadline) = self.request(TokenizeRequest { prompt: Some(prompt.into()) });
        Ok(deadline.call(self.service.clone().tokenize(request)).await?.ids)
    }

    /// The cluster's state, stages and load.
    pub async fn status(&self) -> Result<Status, Error> {
        let (request, deadline) = self.request(StatusRequest {});
        deadline.call(self.service.clone().get_status(request)).await
    }

    /// The recent incidents whose numbers are above `after`, and then each new one.
    pub async fn incidents(&self, after: u64) -> Result<Incidents, Error> {
        let (request, deadline) = self.request(IncidentsRequest { after });
        Ok(Incidents {
            stream: deadline.call(self.service.clone().watch_incidents(request)).await?,
            deadline,
        })
    }

    fn request<T>(&self, message: T) -> (Request<T>, Deadline) {
        let deadline = Deadline(self.timeout.map(|timeout| Instant::now() + timeout));
        let mut request = Request::new(message);
        if let Some(authorization) = &self.authorization {
            request.metadata_mut().insert("authorization", authorization.clone());
        }
        if let Some(timeout) = self.timeout {
            request.set_timeout(timeout);
        }
        (request, deadline)
    }
}

impl Deadline {
    async fn call<T>(self, call: impl Future<Output = tonic::Result<Response<T>>>) -> Result<T, Error> {
        self.bound(call).await.map(Response::into_inner)
    }

    pub(crate) async fn bound<T>(self, work: impl Future<Output = tonic::Result<T>>) -> Result<T, Error> {
        let Some(deadline) = self.0 else { return Ok(work.await?) };
        match tokio::time::timeout_at(deadline, work).await {
            Ok(Ok(value)) => Ok(value),
            // tonic's own timer reports a cancellation.
            Ok(Err(status)) if Instant::now() < deadline => Err(status.into()),
            _ => Err(Error::DeadlineExceeded),
        }
    }
}
