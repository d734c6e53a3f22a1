//! Mutual TLS from one shared secret. The token is the seed of a certificate authority's key, so whoever
//! holds it can issue themselves a certificate that every other holder accepts, and nobody else can.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use rcgen::{
    BasicConstraints, Certificate, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, PKCS_ED25519,
};
use rustls::pki_types::{PrivateKeyDer, PrivatePkcs8KeyDer};
use rustls::server::WebPkiClientVerifier;
use tonic::transport::{ClientTlsConfig, ServerTlsConfig};

/// The name in every certificate. Members are told apart by the token, not by their addresses.
pub(crate) const MEMBER_NAME: &str = "member.tandem.invalid";
/// What comes before the 32-byte seed in an Ed25519 key in PKCS #8 (RFC 8410).
const ED25519_PREFIX: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

/// 256 random bits, written as 64 hexadecimal digits.
#[derive(Clone)]
pub struct Token(blake3::Hash);

#[derive(Debug, thiserror::Error)]
#[error("a join token is 64 hexadecimal digits; make one with `tandem token`")]
pub struct TokenError;

impl Token {
    pub fn generate() -> std::io::Result<Self> {
        Ok(Self(random()?.into()))
    }
}

pub(crate) fn random<const N: usize>() -> std::io::Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|error| std::io::Error::other(error.to_string()))?;
    Ok(bytes)
}

impl FromStr for Token {
    type Err = TokenError;

    fn from_str(text: &str) -> Result<Self, TokenError> {
        text.trim_start_matches('\u{feff}').trim().parse().map(Self).map_err(|_| TokenError)
    }
}

impl fmt::Display for Token {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

/// This process's certificate and key, and the authority that it trusts.
pub struct Identity {
    authority: Certificate,
    certificate: Certificate,
    key: KeyPair,
    mark_key: [u8; 32],
}

impl Identity {
    pub fn new(token: &Token) -> Self {
        Self::issue(token).expect("any seed makes a valid key")
    }

    fn issue(token: &Token) -> Result<Self, rcgen::Error> {
        let seed = blake3::derive_key("tandem cluster certificate authority 1", token.0.as_bytes());
        let authority_key = PrivatePkcs8KeyDer::from([ED25519_PREFIX, &seed].concat());
        let mut authority = CertificateParams::default();
        authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        authority.distinguished_name.push(DnType::CommonName, "Tandem cluster");
        let issuer = CertifiedIssuer::self_signed(
            authority,
            KeyPair::from_pkcs8_der_and_sign_algo(&authority_key, &PKCS_ED25519)?,
        )?;
        let key = KeyPair::generate_for(&PKCS_ED25519)?;
        let certificate = CertificateParams::new([MEMBER_NAME.into()])?.signed_by(&key, &issuer)?;
        let mark_key = blake3::derive_key("tandem cluster discovery 1", token.0.as_bytes());
        Ok(Self { authority: issuer.as_ref().clone(), certificate, key, mark_key })
    }

    /// What only holders of the token can make of a name, and from which nothing of the token follows.
    pub(crate) fn mark(&self, name: &str) -> String {
        blake3::keyed_hash(&self.mark_key, name.as_bytes()).to_hex()[..32].into()
    }

    fn pem(&self) -> (tonic::transport::Identity, tonic::transport::Certificate) {
        let own = tonic::transport::Identity::from_pem(self.certificate.pem(), self.key.serialize_pem());
        (own, tonic::transport::Certificate::from_pem(self.authority.pem()))
    }

    pub(crate) fn grpc_server(&self) -> ServerTlsConfig {
        let (own, authority) = self.pem();
        ServerTlsConfig::new().identity(own).client_ca_root(authority)
    }

    pub(crate) fn grpc_client(&self) -> ClientTlsConfig {
        let (own, authority) = self.pem();
        ClientTlsConfig::new().identity(own).ca_certificate(authority).domain_name(MEMBER_NAME)
    }

    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds with only a C compiler")]
    pub(crate) fn quic(
        &self,
    ) -> Result<(QuicServerConfig, QuicClientConfig), Box<dyn std::error::Error + Send + Sync>> {
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let mut roots = rustls::RootCertStore::empty();
        roots.add(self.authority.der().clone())?;
        let chain = vec![self.certificate.der().clone()];
        let key = PrivateKeyDer::Pkcs8(self.key.serialize_der().into());
        let clients =
            WebPkiClientVerifier::builder_with_provider(roots.clone().into(), provider.clone()).build()?;
        let server = rustls::ServerConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_client_cert_verifier(clients)
            .with_single_cert(chain.clone(), key.clone_key())?;
        let client = rustls::ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_root_certificates(roots)
            .with_client_auth_cert(chain, key)?;
        Ok((server.try_into()?, client.try_into()?))
    }
}
