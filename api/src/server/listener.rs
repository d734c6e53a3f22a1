//! Accepts connections, with TLS if there is a certificate.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::ring;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// The server's certificate and key.
pub struct Tls(TlsAcceptor);

pub trait Connection: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> Connection for T {}

pub struct Listener {
    tcp: TcpListener,
    tls: Option<Tls>,
    /// They run side by side, so that a slow client keeps no other waiting.
    handshakes: JoinSet<Option<(Box<dyn Connection>, SocketAddr)>>,
}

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

impl Listener {
    pub fn new(tcp: TcpListener, tls: Option<Tls>) -> Self {
        Self { tcp, tls, handshakes: JoinSet::new() }
    }
}

impl axum::serve::Listener for Listener {
    type Io = Box<dyn Connection>;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Self::Io, SocketAddr) {
        loop {
            let (stream, address) = tokio::select! {
                accepted = axum::serve::Listener::accept(&mut self.tcp) => accepted,
                Some(done) = self.handshakes.join_next() => match done {
                    Ok(Some(connection)) => return connection,
                    _ => continue,
                },
            };
            // It fails only on a connection that has already closed.
            stream.set_nodelay(true).ok();
            let Some(Tls(acceptor)) = &self.tls else { return (Box::new(stream), address) };
            let handshake = timeout(HANDSHAKE_TIMEOUT, acceptor.accept(stream));
            self.handshakes.spawn(async move {
                let stream =
                    handshake.await.ok()?.inspect_err(|cause| tracing::debug!(%address, %cause, "no TLS"));
                Some((Box::new(stream.ok()?) as _, address))
            });
        }
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.tcp.local_addr()
    }
}
