//! Who may use the server: whoever has the key, or without one, programs on this machine.

use std::io;
use std::net::{IpAddr, SocketAddr};

use axum::extract::{Request, State};
use axum::http::header::{AUTHORIZATION, HOST, ORIGIN, WWW_AUTHENTICATE};
use axum::http::{HeaderMap, HeaderValue, StatusCode, Uri};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use super::{Failure, HEALTH};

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
    let headers = request.headers();
    match access {
        Access::Key(key) if request.uri().path() != HEALTH && bearer(headers) != Some(key) => {
            let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`";
            let failure = Failure::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message);
            ([(WWW_AUTHENTICATE, "Bearer")], failure).into_response()
        }
        // A web page can make a browser call loopback, but not hide the page's own name.
        Access::Loopback
            if let Some(name) =
                [HOST, ORIGIN].iter().find(|name| !headers.get_all(*name).iter().all(names_loopback)) =>
        {
            let message =
                format!("the {name} header names another machine; to allow that, serve with --api-key");
            Failure::new(StatusCode::FORBIDDEN, "foreign_host", message).into_response()
        }
        _ => next.run(request).await,
    }
}

fn bearer(headers: &HeaderMap) -> Option<blake3::Hash> {
    let (scheme, key) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| blake3::hash(key.trim().as_bytes()))
}

fn names_loopback(header: &HeaderValue) -> bool {
    let uri = Uri::try_from(header.as_bytes()).unwrap_or_default();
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
