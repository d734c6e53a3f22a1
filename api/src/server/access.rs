//! Who may use the server: whoever has the key, or without one, programs on this machine.

use std::io;
use std::net::{IpAddr, SocketAddr};

use axum::extract::{Request, State};
use axum::http::header::{AUTHORIZATION, HOST, ORIGIN, WWW_AUTHENTICATE};
use axum::http::{HeaderMap, HeaderName, HeaderValue, StatusCode, Uri};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use super::{Failure, HEALTH, Protocol, grpc, page};

#[derive(Clone, Copy)]
pub enum Access {
    /// The key's hash, which compares in constant time whatever the lengths.
    Key(blake3::Hash),
    Loopback,
}

impl Access {
    pub fn new(key: Option<&str>, address: SocketAddr) -> io::Result<Self> {
        let problem = match key {
            Some(key) if !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic()) => {
                return Ok(Self::Key(blake3::hash(key.as_bytes())));
            }
            None if address.ip().to_canonical().is_loopback() => return Ok(Self::Loopback),
            Some(_) => "an API key must be one or more printable ASCII characters, without spaces".into(),
            None => format!("other machines can reach {address}, so serving there needs --api-key"),
        };
        Err(io::Error::new(io::ErrorKind::InvalidInput, problem))
    }
}

pub async fn check(State(access): State<Access>, request: Request, next: Next) -> Response {
    match access {
        Access::Key(key)
            if !is_public(request.uri().path()) && !keys(request.headers()).any(|sent| sent == key) =>
        {
            let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`";
            let failure = Failure::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message);
            ([(WWW_AUTHENTICATE, "Bearer")], failure.respond(Protocol::of(&request))).into_response()
        }
        // A web page can make a browser call loopback, but not hide the page's own name.
        Access::Loopback if let Some(name) = foreign_header(&request) => {
            let message =
                format!("the {name} header names another machine; to allow that, serve with --api-key");
            Failure::new(StatusCode::FORBIDDEN, "foreign_host", message).respond(Protocol::of(&request))
        }
        _ => next.run(request).await,
    }
}

/// The page holds nothing of the server's, and asks for the key itself.
fn is_public(path: &str) -> bool {
    path == HEALTH || path.starts_with(grpc::HEALTH) || page::FILES.iter().any(|&(file, ..)| file == path)
}

/// Anthropic's clients have a header of their own.
fn keys(headers: &HeaderMap) -> impl Iterator<Item = blake3::Hash> {
    let text = |name: &str| headers.get(name)?.to_str().ok();
    let bearer = text(AUTHORIZATION.as_str()).and_then(|value| value.split_once(' '));
    let bearer = bearer.and_then(|(scheme, key)| scheme.eq_ignore_ascii_case("bearer").then_some(key));
    bearer.into_iter().chain(text("x-api-key")).map(|key| blake3::hash(key.trim().as_bytes()))
}

fn foreign_header(request: &Request) -> Option<HeaderName> {
    // HTTP/2 has the host in the target.
    if request.uri().host().is_some() && !names_loopback(request.uri()) {
        return Some(HOST);
    }
    let is_local = |value: &HeaderValue| names_loopback(&Uri::try_from(value.as_bytes()).unwrap_or_default());
    [HOST, ORIGIN].into_iter().find(|name| !request.headers().get_all(name).iter().all(is_local))
}

fn names_loopback(uri: &Uri) -> bool {
    let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
    host.eq_ignore_ascii_case("localhost")
        || host.parse().is_ok_and(|ip: IpAddr| ip.to_canonical().is_loopback())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_beyond_loopback_needs_a_key() {
        let address = SocketAddr::from(([0, 0, 0, 0], 8080));
        assert!(Access::new(None, address).is_err_and(|error| error.to_string().contains("--api-key")));
        assert!(Access::new(Some("key"), address).is_ok());
    }
}
