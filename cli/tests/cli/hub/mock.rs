//! A hub and its file server, on two ports of loopback.
//!
//! It answers as huggingface_hub 2.8 expects the real one to:
//! - `hf_api.py`, `list_repo_tree` and `RepoFile`: the listing; `utils/_pagination.py`: its `Link` header.
//! - `file_download.py`, `get_hf_file_metadata`: a large file's commit, hash and size are on a redirect to another
//!   server. Redirects within the hub, for a small file or a renamed repository, are followed. `_normalize_etag`: an
//!   ETag may be weak. `http_get`: a server may ignore `Range`.
//! - `utils/_http.py`, `hf_raise_for_status`: the refusals; `parse_ratelimit_headers`: the 429.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};
use sha1::Sha1;
use sha2::{Digest, Sha256};

/// The token that may read `owner/gated` and `owner/private`.
pub const TOKEN: &str = "hf_key";
/// A valid token, of an account without that access.
pub const OTHER_TOKEN: &str = "hf_other";
const ENTRIES_ON_A_PAGE: usize = 3;

/// The same files as `owner/open`, which was `owner/old`, and as `owner/gated` and `owner/private`.
#[derive(Default)]
pub struct Hub {
    pub url: String,
    cdn_url: String,
    pub files: BTreeMap<String, Vec<u8>>,
    pub commit: String,
    pub faults: Faults,
    /// Every request, to either server.
    pub log: Vec<Request>,
    /// The bytes of large files that have been sent.
    pub sent: usize,
    /// The file server takes only the newest signature, and only once.
    signature: usize,
}

#[derive(Default)]
pub struct Faults {
    /// Each is given once, in place of the answer to the first request whose line has that text in it.
    pub once: Vec<(&'static str, Reply)>,
    /// Once this many bytes of large files have been sent in all, every body is cut.
    pub cut_at: Option<usize>,
    /// Each body of a large file is cut after this many bytes.
    pub cut_each_after: Option<usize>,
    pub corrupts: bool,
    pub ignores_ranges: bool,
    /// A listing's later pages are on the other server.
    pub pages_elsewhere: bool,
    /// Files are served without redirects, as by a caching mirror.
    pub is_mirror: bool,
}

pub struct Request {
    /// The method and the target, as in `GET /path?query`.
    pub line: String,
    pub is_for_cdn: bool,
    pub token: Option<String>,
    range: Option<String>,
}

pub struct Reply {
    status: u16,
    headers: Vec<String>,
    body: Vec<u8>,
    /// What `Content-Length` promises, which is more than a body that is cut.
    len: usize,
}

impl Reply {
    pub fn new(status: u16) -> Self {
        Self { status, headers: Vec::new(), body: Vec::new(), len: 0 }
    }

    pub fn with(mut self, name: &str, value: impl std::fmt::Display) -> Self {
        self.headers.push(format!("{name}: {value}\r\n"));
        self
    }

    pub fn body(self, body: impl Into<Vec<u8>>) -> Self {
        let body = body.into();
        Self { len: body.len(), body, ..self }
    }

    /// The connection closes before the body.
    pub fn cut(self) -> Self {
        Self { body: Vec::new(), ..self }
    }

    fn redirect(status: u16, location: &str) -> Self {
        Self::new(status).with("Location", location).body(format!("Redirecting to {location}"))
    }

    pub fn rate_limited(seconds: u64) -> Self {
        let policy = r#""fixed window";"api";q=500;w=300"#;
        Self::new(429).with("RateLimit", format!(r#""api";r=0;t={seconds}"#)).with("RateLimit-Policy", policy)
    }
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

pub fn sha256(bytes: &[u8]) -> String {
    hex(&Sha256::digest(bytes))
}

fn git_hash(bytes: &[u8]) -> String {
    hex(&Sha1::new_with_prefix(format!("blob {}\0", bytes.len())).chain_update(bytes).finalize())
}

fn is_large(name: &str) -> bool {
    !name.ends_with(".json")
}

impl Hub {
    pub fn start(files: BTreeMap<String, Vec<u8>>) -> Arc<Mutex<Self>> {
        let hub_listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let cdn_listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", hub_listener.local_addr().unwrap());
        let cdn_url = format!("http://{}", cdn_listener.local_addr().unwrap());
        let hub = Arc::new(Mutex::new(Self { url, cdn_url, files, commit: "c".repeat(40), ..Self::default() }));
        for (listener, is_cdn) in [(hub_listener, false), (cdn_listener, true)] {
            let hub = Arc::clone(&hub);
            std::thread::spawn(move || {
                for socket in listener.incoming().flatten() {
                    // A client may hang up once it has read enough.
                    _ = serve(&hub, socket, is_cdn);
                }
            });
        }
        hub
    }

    fn answer(&mut self, request: &Request) -> Reply {
        if let Some(at) = self.faults.once.iter().position(|(text, _)| request.line.contains(text)) {
            return self.faults.once.remove(at).1;
        }
        let target = request.line.split_once(' ').unwrap().1.replace("%20", " ");
        let (path, query) = target.split_once('?').unwrap_or((&target, ""));
        let parts: Vec<&str> = path.split('/').skip(1).collect();
        match parts[..] {
            ["cdn", hash] if request.is_for_cdn => self.on_cdn(request, hash, query),
            ["api", "models", "owner", "old", ..] | ["owner", "old", ..] => {
                Reply::redirect(307, &target.replacen("/old/", "/open/", 1))
            }
            ["api", "models", "owner", repo, "tree", "main"] => {
                // Anyone may list a gated repository.
                let refusal = refusal(repo, request).filter(|_| repo != "gated");
                refusal.unwrap_or_else(|| self.listing(path, query))
            }
            ["owner", repo, "resolve", revision, ..] => {
                refusal(repo, request).unwrap_or_else(|| self.resolve(request, repo, revision, &parts[4..].join("/")))
            }
            ["api", "resolve-cache", "models", "owner", repo, _, ..] => {
                refusal(repo, request).unwrap_or_else(|| self.direct(request, &parts[6..].join("/")))
            }
            _ => Reply::new(404),
        }
    }

    fn listing(&self, path: &str, query: &str) -> Reply {
        let mut entries: Vec<Value> = Vec::new();
        for (name, bytes) in &self.files {
            if let Some((folder, _)) = name.split_once('/') {
                entries.push(json!({"type": "directory", "oid": "d".repeat(40), "size": 0, "path": folder}));
                if !query.contains("recursive=true") {
                    continue;
                }
            }
            let mut entry = json!({"type": "file", "oid": git_hash(bytes), "size": bytes.len(), "path": name});
            if is_large(name) {
                entry["oid"] = git_hash(b"the pointer that Git stores").into();
                entry["lfs"] = json!({"oid": sha256(bytes), "size": bytes.len(), "pointerSize": 134});
                entry["xetHash"] = "e".repeat(64).into();
            }
            entries.push(entry);
        }
        let first = query.split_once("cursor=").map_or(0, |(_, cursor)| cursor.parse().unwrap());
        let end = entries.len().min(first + ENTRIES_ON_A_PAGE);
        let reply = Reply::new(200).body(Value::from(&entries[first..end]).to_string());
        if end == entries.len() {
            return reply;
        }
        let server = if self.faults.pages_elsewhere { &self.cdn_url } else { &self.url };
        reply.with("Link", format!(r#"<{server}{path}?recursive=true&cursor={end}>; rel="next""#))
    }

    fn resolve(&mut self, request: &Request, repo: &str, revision: &str, name: &str) -> Reply {
        let commit = self.commit.clone();
        if revision != "main" && revision != commit {
            return Reply::new(404).with("X-Error-Code", "RevisionNotFound");
        }
        let Some(bytes) = self.files.get(name) else {
            return Reply::new(404).with("X-Error-Code", "EntryNotFound").with("X-Repo-Commit", commit);
        };
        if self.faults.is_mirror {
            return self.direct(request, name);
        }
        if !is_large(name) {
            return Reply::redirect(307, &format!("/api/resolve-cache/models/owner/{repo}/{commit}/{name}"));
        }
        let hash = sha256(bytes);
        Reply::redirect(302, &format!("{}/cdn/{hash}?signature={}", self.cdn_url, self.signature))
            .with("X-Repo-Commit", commit)
            .with("X-Linked-Etag", format!("\"{hash}\""))
            .with("X-Linked-Size", bytes.len())
            .with("X-Xet-Hash", "e".repeat(64))
    }

    /// A file from the hub itself.
    fn direct(&mut self, request: &Request, name: &str) -> Reply {
        let bytes = &self.files[name];
        let etag = if is_large(name) { format!("\"{}\"", sha256(bytes)) } else { format!("W/\"{}\"", git_hash(bytes)) };
        self.contents(request, name).with("ETag", etag).with("X-Repo-Commit", &self.commit)
    }

    fn on_cdn(&mut self, request: &Request, hash: &str, query: &str) -> Reply {
        if query != format!("signature={}", self.signature) {
            return Reply::new(403);
        }
        self.signature += 1;
        let name = self.files.iter().find(|(_, bytes)| sha256(bytes) == hash).unwrap().0.clone();
        self.contents(request, &name).with("ETag", format!("\"{}\"", "e".repeat(64)))
    }

    fn contents(&mut self, request: &Request, name: &str) -> Reply {
        let file = &self.files[name];
        let mut reply = match request.range.as_ref().filter(|_| !self.faults.ignores_ranges) {
            None => Reply::new(200).body(&file[..]),
            Some(range) => {
                let (first, last) = range.split_once('-').unwrap();
                let part = &file[first.parse().unwrap()..=last.parse().unwrap()];
                Reply::new(206).with("Content-Range", format!("bytes {range}/{}", file.len())).body(part)
            }
        };
        if request.line.starts_with("GET") && is_large(name) {
            reply.body[reply.len - 1] ^= u8::from(self.faults.corrupts);
            if let Some(most) = self.faults.cut_at.map(|cut| cut - self.sent).or(self.faults.cut_each_after) {
                reply.body.truncate(most);
            }
            self.sent += reply.body.len();
        }
        reply
    }
}

fn refusal(repo: &str, request: &Request) -> Option<Reply> {
    let token = request.token.as_deref();
    match (repo, token) {
        ("open", _) | ("gated" | "private", Some(TOKEN)) => None,
        ("gated", None) => Some(Reply::new(401).with("X-Error-Code", "GatedRepo")),
        ("gated", Some(OTHER_TOKEN)) => Some(Reply::new(403).with("X-Error-Code", "GatedRepo")),
        (_, None) => Some(Reply::new(401).with("X-Error-Message", "Invalid username or password.")),
        (_, Some(TOKEN | OTHER_TOKEN)) => Some(Reply::new(404).with("X-Error-Code", "RepoNotFound")),
        (_, Some(_)) => Some(Reply::new(401).with("X-Error-Message", "Invalid credentials in Authorization header")),
    }
}

fn serve(hub: &Mutex<Hub>, mut socket: TcpStream, is_for_cdn: bool) -> io::Result<()> {
    let lines = BufReader::new(&socket).lines().map_while(Result::ok);
    let lines: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
    let Some(line) = lines.first().and_then(|line| line.strip_suffix(" HTTP/1.1")) else { return Ok(()) };
    let after = |start: &str| lines.iter().find_map(|line| line.strip_prefix(start)).map(str::to_owned);
    let request = Request {
        line: line.into(),
        is_for_cdn,
        token: after("authorization: Bearer "),
        range: after("range: bytes="),
    };
    let mut hub = hub.lock().unwrap();
    let Reply { status, headers, body, len } = hub.answer(&request);
    hub.log.push(request);
    drop(hub);
    write!(socket, "HTTP/1.1 {status} \r\n{}Content-Length: {len}\r\nConnection: close\r\n\r\n", headers.concat())?;
    socket.write_all(if line.starts_with("HEAD") { &[] } else { &body })
}
