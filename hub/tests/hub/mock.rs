//! A hub on loopback with one repository, `owner/repo`.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};

use serde_json::{Value, json};
use tandem_hub::Hub;
use tempfile::TempDir;

pub const COMMIT: &str = "c0ffee";
const PAGE_FILES: usize = 4;

#[derive(Default)]
pub struct Repo {
    pub files: BTreeMap<String, String>,
    pub token: Option<&'static str>,
    /// Downloads stop after this many bytes.
    pub cut: Option<usize>,
    pub damage: bool,
    pub ignore_ranges: bool,
    pub requests: usize,
    /// Each file that was sent, with the offset that it was sent from.
    pub sent: Vec<(String, usize)>,
}

pub struct Mock {
    pub hub: Hub,
    repo: Arc<Mutex<Repo>>,
    _cache: TempDir,
}

impl Mock {
    /// Each file holds its own path.
    pub fn new(paths: &[&str]) -> Self {
        let files = paths.iter().map(|&path| (path.into(), path.into())).collect();
        let repo = Arc::new(Mutex::new(Repo { files, ..Repo::default() }));
        let (listener, cache) = (TcpListener::bind("127.0.0.1:0").unwrap(), tempfile::tempdir().unwrap());
        let endpoint = format!("http://{}/", listener.local_addr().unwrap());
        let served = repo.clone();
        std::thread::spawn(move || {
            listener.incoming().for_each(|stream| served.lock().unwrap().answer(&stream.unwrap()));
        });
        Self {
            hub: Hub { endpoint, token: None, cache: cache.path().into(), offline: false },
            repo,
            _cache: cache,
        }
    }

    pub fn repo(&self) -> MutexGuard<'_, Repo> {
        self.repo.lock().unwrap()
    }
}

impl Repo {
    fn answer(&mut self, mut stream: &TcpStream) {
        let lines = BufReader::new(stream).lines().map(Result::unwrap);
        let lines = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
        let header = |start: &str| lines.iter().find_map(|line| line.strip_prefix(start));
        let target = lines[0].split(' ').nth(1).unwrap().replace("%20", " ");
        self.requests += 1;

        let (mut head, mut body, mut cut) = ("200 OK".to_string(), String::new(), None);
        if header("authorization: Bearer ") != self.token {
            head = "401 Unauthorized".into();
        } else if target == "/api/models/owner/repo/revision/main" {
            body = json!({"sha": COMMIT}).to_string();
        } else if let Some(query) = target.strip_prefix(&format!("/api/models/owner/repo/tree/{COMMIT}?")) {
            let start = query.strip_prefix("cursor=").map_or(0, |start| start.parse().unwrap());
            body = Value::from_iter(self.files.iter().skip(start).take(PAGE_FILES).map(entry)).to_string();
            if start + PAGE_FILES < self.files.len() {
                head += &format!("\r\nlink: </tree?cursor={}>; rel=\"next\"", start + PAGE_FILES);
            }
        } else if let Some(path) = target.strip_prefix(&format!("/owner/repo/resolve/{COMMIT}/")) {
            head = format!("302 Found\r\nlocation: /storage/{}", path.replace(' ', "%20"));
        } else if let Some(path) = target.strip_prefix("/storage/") {
            let range = header("range: bytes=").filter(|_| !self.ignore_ranges);
            let offset = range.map_or(0, |range| range.trim_end_matches('-').parse().unwrap());
            head = if range.is_some() { "206 Partial Content".into() } else { head };
            body = self.files[path][offset..].into();
            body = if self.damage { body.to_uppercase() } else { body };
            cut = self.cut;
            self.sent.push((path.into(), offset));
        } else {
            head = "404 Not Found".into();
        }
        let (length, body) = (body.len(), &body[..cut.unwrap_or(body.len())]);
        let reply = format!("HTTP/1.1 {head}\r\nconnection: close\r\ncontent-length: {length}\r\n\r\n{body}");
        stream.write_all(reply.as_bytes()).unwrap();
    }
}

fn entry((path, contents): (&String, &String)) -> Value {
    let digest = ring::digest::digest(&ring::digest::SHA256, contents.as_bytes());
    let hash: String = digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
    let lfs = (!path.ends_with(".json")).then(|| json!({"oid": hash}));
    json!({"type": "file", "path": path, "size": contents.len(), "oid": hash[..40], "lfs": lfs})
}
