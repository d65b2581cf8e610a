//! Downloads, from a mock hub on loopback.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use serde_json::json;
use sha2::{Digest, Sha256};

use crate::*;

const WEIGHTS: &str = "model.safetensors";

#[derive(Default)]
struct Hub {
    files: BTreeMap<String, Vec<u8>>,
    /// The bytes of weights that it has sent, and after which every connection is cut.
    sent: usize,
    cut_at: Option<usize>,
    corrupts: bool,
}

impl Hub {
    fn answer(&mut self, request: &str, socket: &mut TcpStream) -> std::io::Result<()> {
        let mut reply = |status: &str, headers: &str, len: usize, body: &[u8]| {
            write!(socket, "HTTP/1.1 {status}\r\n{headers}Content-Length: {len}\r\nConnection: close\r\n\r\n")?;
            socket.write_all(if request.starts_with("HEAD") { &[] } else { body })
        };
        let path = request.split([' ', '?']).nth(1).unwrap();
        match path.split('/').skip(1).collect::<Vec<_>>()[..] {
            ["api", "models", "owner", "open" | "gated", "tree", ..] => {
                let list = self
                    .files
                    .iter()
                    .map(|(name, bytes)| json!({"type": "file", "oid": "", "path": name, "size": bytes.len()}));
                let list = list.collect::<Value>().to_string();
                reply("200 OK", "", list.len(), list.as_bytes())
            }
            ["owner", "gated", ..] if !request.contains("Bearer hf_key") => reply("401 Unauthorized", "", 0, &[]),
            ["owner", _, "resolve", _, name] => {
                let (file, range) = (
                    &self.files[name],
                    request.split_once("bytes=").and_then(|(_, range)| range.lines().next()?.split_once('-')),
                );
                let hash: String = Sha256::digest(file).iter().map(|byte| format!("{byte:02x}")).collect();
                let mut body = range
                    .map_or(&file[..], |(first, last)| &file[first.parse().unwrap()..=last.parse().unwrap()])
                    .to_vec();
                let len = body.len();
                if request.starts_with("GET") && !name.ends_with(".json") {
                    body[len - 1] ^= u8::from(self.corrupts);
                    body.truncate(self.cut_at.map_or(len, |cut| cut - self.sent));
                    self.sent += body.len();
                }
                let headers = format!("ETag: \"{hash}\"\r\nX-Repo-Commit: {}\r\n", "c".repeat(40));
                reply(if range.is_some() { "206 Partial Content" } else { "200 OK" }, &headers, len, &body)
            }
            _ => reply("404 Not Found", "", 0, &[]),
        }
    }
}

/// A bench whose model is also on a hub, as `owner/open` and `owner/gated`.
fn with_hub() -> (Bench, Arc<Mutex<Hub>>) {
    let (mut bench, listener) = (Bench::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let files = ["config.json", "tokenizer.json", "tokenizer_config.json", WEIGHTS]
        .map(|name| (name.into(), std::fs::read(bench.path(name)).unwrap()));
    let hub = Arc::new(Mutex::new(Hub { files: files.into(), ..Hub::default() }));
    bench.environment = vec![
        ("HF_ENDPOINT", format!("http://{}", listener.local_addr().unwrap())),
        ("HF_HUB_OFFLINE", "0".into()),
        ("NO_PROXY", "*".into()),
    ];
    let served = Arc::clone(&hub);
    std::thread::spawn(move || {
        for mut socket in listener.incoming().flatten() {
            let lines = BufReader::new(&socket).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
            let request = lines.collect::<Vec<_>>().join("\n");
            _ = (!request.is_empty()).then(|| served.lock().unwrap().answer(&request, &mut socket));
        }
    });
    (bench, hub)
}

const RUN: &str = "run -dev cpu -p hi -n 9 -s 1 -m";

#[test]
fn a_download_resumes_where_it_was_cut_and_then_needs_no_network() {
    let (mut bench, hub) = with_hub();
    hub.lock().unwrap().cut_at = Some(300_000);
    bench.assert_refused(&format!("{RUN} owner/open"), 1, "resume");
    hub.lock().unwrap().cut_at = None;
    let want = bench.run(&format!("{RUN} .")).out;
    std::thread::scope(|scope| {
        (0..2).for_each(|_| _ = scope.spawn(|| assert_eq!(bench.run(&format!("{RUN} owner/open")).out, want)))
    });
    let sent_once = |hub: &Hub| hub.sent == hub.files[WEIGHTS].len();
    assert!(sent_once(&hub.lock().unwrap()) && bench.path("hf/hub/models--owner--open").exists());

    std::fs::remove_dir_all(bench.path("cache")).unwrap();
    bench.environment.push(("HF_HUB_OFFLINE", "1".into()));
    assert_eq!(bench.run(&format!("{RUN} owner/open")).out, want);
    bench.assert_refused(&format!("{RUN} owner/gated"), 1, "HF_HUB_OFFLINE");
}

#[test]
fn what_is_corrupt_gated_or_misspelt_is_explained() {
    let (mut bench, hub) = with_hub();
    bench.assert_refused(&format!("{RUN} owner/opne"), 1, "spelling");
    bench.assert_refused(&format!("{RUN} owner/gated"), 1, "HF_TOKEN");
    bench.environment.push(("HF_TOKEN", "hf_key".into()));
    hub.lock().unwrap().corrupts = true;
    bench.assert_refused(&format!("{RUN} owner/gated"), 1, "hash");
    hub.lock().unwrap().corrupts = false;
    bench.run(&format!("{RUN} owner/gated"));

    bench.environment.push(("HF_HUB_DOWNLOAD_TIMEOUT", "1".into()));
    let _silenced = hub.lock().unwrap();
    bench.run("tokenize -f config.json -m owner/gated");
    bench.assert_refused(&format!("{RUN} owner/open"), 1, "does not answer");
}

#[test]
fn a_plan_reads_only_headers() {
    let (bench, hub) = with_hub();
    let gguf = TinyModel::qwen3_moe(1, true).save_gguf();
    hub.lock().unwrap().files.insert("tiny-F32.gguf".into(), std::fs::read(&gguf).unwrap());
    let weights = |model: &str| {
        bench.json(&format!("plan -dev cpu --deterministic -o json -m {model}"))["memory"][0]["weights_mib"].take()
    };
    assert_eq!(
        [weights("owner/open"), weights("owner/open:f32")],
        [weights("."), weights(gguf.path().to_str().unwrap())]
    );
    assert_eq!(hub.lock().unwrap().sent, 2 * (256 << 10));
    bench.assert_refused("plan -m owner/open:Q4_K_M", 1, "tiny-F32");
}
