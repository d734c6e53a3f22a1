//! A repository on the hub, at the commit that its main branch had when it was opened.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::path::{Component, Path};
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use ureq::config::RedirectAuthHeaders;
use ureq::http::{Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use crate::{Error, Hub};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// A mirror may fetch a large file in full before it answers.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(300);
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');

#[derive(Deserialize)]
pub(crate) struct File {
    pub path: String,
    #[serde(default)]
    pub size: u64,
    oid: String,
    lfs: Option<Lfs>,
}

#[derive(Deserialize)]
struct Lfs {
    oid: String,
}

impl File {
    /// The SHA-256 of the contents, which the hub gives for large files.
    pub fn sha256(&self) -> Option<&str> {
        self.lfs.as_ref().map(|lfs| lfs.oid.as_str())
    }

    /// The name of the contents in the cache.
    pub fn blob(&self) -> &str {
        self.sha256().unwrap_or(&self.oid)
    }
}

pub(crate) struct Remote<'a> {
    agent: Agent,
    endpoint: &'a str,
    token: Option<&'a str>,
    repo: &'a str,
    commit: String,
    files: BTreeMap<String, File>,
}

impl<'a> Remote<'a> {
    pub fn open(hub: &'a Hub, repo: &'a str) -> Result<Self, Error> {
        #[derive(Deserialize)]
        struct Revision {
            sha: String,
        }
        let endpoint = hub.endpoint.trim_end_matches('/');
        let token = hub.token.as_deref().filter(|token| !token.is_empty());
        let mut remote =
            Self { agent: agent(), endpoint, token, repo, commit: String::new(), files: BTreeMap::new() };

        let url = format!("{endpoint}/api/models/{repo}/revision/main");
        remote.commit = json::<Revision>(&url, remote.get(&url, repo, 0)?)?.sha;
        if !is_hash(&remote.commit) {
            return Err(Error::Answer { url, problem: "a commit that is not a hash".into() });
        }
        let mut page = Some(format!("{endpoint}/api/models/{repo}/tree/{}?recursive=true", remote.commit));
        while let Some(url) = page {
            let response = remote.get(&url, repo, 0)?;
            page =
                next_page(&response).map(|query| format!("{}?{query}", url.split('?').next().unwrap_or("")));
            let files =
                json::<Vec<File>>(&url, response)?.into_iter().filter(|file| stays_inside(&file.path));
            remote.files.extend(files.map(|file| (file.path.clone(), file)));
        }
        Ok(remote)
    }

    pub fn commit(&self) -> &str {
        &self.commit
    }

    pub fn paths(&self) -> BTreeSet<String> {
        self.files.keys().cloned().collect()
    }

    pub fn file(&self, path: &str) -> Result<&File, Error> {
        let problem = match self.files.get(path) {
            Some(file) if is_hash(file.blob()) => return Ok(file),
            Some(_) => {
                format!("hides the hash of {path}; if it is gated, set HF_TOKEN to a token that may read it")
            }
            None => format!("has no {path}"),
        };
        Err(Error::Contents { repo: self.repo.into(), problem })
    }

    /// The file's bytes, and where they start: at `offset`, or at zero if the server will not skip.
    pub fn read(&self, file: &File, offset: u64) -> Result<(u64, impl Read + use<>), Error> {
        let path = utf8_percent_encode(&file.path, ESCAPED);
        let url = format!("{}/{}/resolve/{}/{path}", self.endpoint, self.repo, self.commit);
        let response = self.get(&url, &format!("{} of {}", file.path, self.repo), offset)?;
        let start = if response.status() == StatusCode::PARTIAL_CONTENT { offset } else { 0 };
        Ok((start, response.into_body().into_reader()))
    }

    fn get(&self, url: &str, what: &str, offset: u64) -> Result<Response<Body>, Error> {
        let mut request = self.agent.get(url);
        if let Some(token) = self.token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        if offset > 0 {
            request = request.header("range", format!("bytes={offset}-"));
        }
        request.call().map_err(|error| match error {
            ureq::Error::StatusCode(status @ (401 | 403 | 404)) => {
                Error::Refused { what: what.into(), status }
            }
            ureq::Error::StatusCode(status) => {
                Error::Answer { url: url.into(), problem: format!("HTTP {status}; try again later") }
            }
            cause => Error::Unreachable { url: url.into(), cause: cause.to_string() },
        })
    }
}

/// TLS that trusts what the system does.
#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds with only a C compiler")]
pub fn tls() -> TlsConfig {
    TlsConfig::builder()
        .unversioned_rustls_crypto_provider(rustls::crypto::ring::default_provider().into())
        .root_certs(RootCerts::PlatformVerifier)
        .build()
}

fn agent() -> Agent {
    Agent::config_builder()
        .tls_config(tls())
        .user_agent(concat!("tandem/", env!("CARGO_PKG_VERSION")))
        .redirect_auth_headers(RedirectAuthHeaders::SameHost)
        .timeout_connect(Some(CONNECT_TIMEOUT))
        .timeout_per_read(Some(SILENCE_TIMEOUT))
        .build()
        .new_agent()
}

fn json<T: DeserializeOwned>(url: &str, response: Response<Body>) -> Result<T, Error> {
    let problem = |problem| Error::Answer { url: url.into(), problem };
    let body =
        response.into_body().read_to_vec().map_err(|cause| problem(format!("a broken body: {cause}")))?;
    serde_json::from_slice(&body).map_err(|cause| problem(format!("something other than a listing: {cause}")))
}

/// The query of the next page. A mirror's links name the hub itself, so the rest is not used.
fn next_page(response: &Response<Body>) -> Option<&str> {
    let links = response.headers().get("link")?.to_str().ok()?;
    let link = links.split(',').find(|link| link.contains("rel=\"next\""))?;
    Some(link.split_once('?')?.1.split_once('>')?.0)
}

/// Hashes become file names, so nothing else may pass for one.
fn is_hash(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn stays_inside(path: &str) -> bool {
    Path::new(path).components().all(|part| matches!(part, Component::Normal(_)))
}
