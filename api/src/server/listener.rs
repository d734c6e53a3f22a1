//! Accepts connections, with TLS if there is a certificate.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::{BoxError, Router};
use futures_util::TryFutureExt;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use hyper_util::server::graceful::{GracefulShutdown, Watcher};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::ring;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// It also ends an idle connection, so it is longer than clients keep one for reuse.
const HEADER_TIMEOUT: Duration = Duration::from_secs(120);

/// The server's certificate and key.
#[derive(Clone)]
pub struct Tls(TlsAcceptor);

trait Connection: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> Connection for T {}

impl Tls {
    /// `chain` has the server's own certificate first.
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds with only a C compiler")]
    pub fn from_pem(chain: &[u8], key: &[u8]) -> Result<Self, String> {
        let chain = CertificateDer::pem_slice_iter(without_mark(chain)).collect::<Result<Vec<_>, _>>();
        let chain = chain.ok().filter(|chain| !chain.is_empty()).ok_or("the certificate is not in PEM")?;
        let key = PrivateKeyDer::from_pem_slice(without_mark(key))
            .map_err(|_| "the key is not an unencrypted private key in PEM")?;
        let mut config = ServerConfig::builder_with_provider(ring::default_provider().into())
            .with_safe_default_protocol_versions()
            .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key))
            .map_err(|cause| cause.to_string())?;
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        Ok(Self(Arc::new(config).into()))
    }
}

/// Without the byte order mark that some editors save.
pub fn without_mark(text: &[u8]) -> &[u8] {
    text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text)
}

/// Serves each connection until `stopped`, and then waits for their last responses.
pub async fn listen(
    mut tcp: TcpListener,
    tls: Option<Tls>,
    router: Router,
    stopped: impl Future<Output = ()>,
) {
    let (open, mut stopped) = (GracefulShutdown::new(), pin!(stopped));
    loop {
        let (stream, address) = tokio::select! {
            // It waits out a lack of file descriptors.
            accepted = axum::serve::Listener::accept(&mut tcp) => accepted,
            () = &mut stopped => return open.shutdown().await,
        };
        let serving = connection(stream, tls.clone(), router.clone(), open.watcher());
        tokio::spawn(
            serving.inspect_err(move |cause| tracing::debug!(%address, %cause, "a connection failed")),
        );
    }
}

async fn connection(
    tcp: TcpStream,
    tls: Option<Tls>,
    router: Router,
    watcher: Watcher,
) -> Result<(), BoxError> {
    tcp.set_nodelay(true)?;
    let stream: Box<dyn Connection> = match tls {
        Some(Tls(acceptor)) => Box::new(timeout(HANDSHAKE_TIMEOUT, acceptor.accept(tcp)).await??),
        None => Box::new(tcp),
    };
    let mut http = Builder::new(TokioExecutor::new());
    http.http1().timer(TokioTimer::new()).header_read_timeout(HEADER_TIMEOUT);
    watcher.watch(http.serve_connection(TokioIo::new(stream), TowerToHyperService::new(router))).await
}
