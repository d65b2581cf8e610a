//! What worked with the first release still works. `tests/released/` holds files that it wrote, and a record of its
//! interface.
//!
//! These tests go through the program alone, and spell out the release's rules for naming files, so that a change to
//! the product cannot change what they expect.

mod interface;
mod stored;

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, ChildStderr};
use std::time::Duration;

use crate::*;

/// The options with which the release ran the fixtures' model.
const MODEL: &str = "-m model -dev cpu -t 1 -c 256";

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/released").join(name)
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

fn list(value: &Value) -> &[Value] {
    let items = value.as_array().unwrap();
    assert!(!items.is_empty(), "a loop over an empty list would test nothing");
    items
}

/// Writes a file, and the folders above it.
fn place(path: &Path, contents: impl AsRef<[u8]>) {
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::write(path, contents).unwrap();
}

/// A folder with copies of the fixtures' model, traces and text.
fn released_bench() -> Bench {
    // The cache folder's files are named after paths with no link in them, and macOS's temporary folder has one.
    let folder = tempfile::tempdir_in(std::env::temp_dir().canonicalize().unwrap()).unwrap();
    let bench = Bench { folder, ..Bench::new() };
    for name in ["model", "traces"] {
        for file in fixture(name).read_dir().unwrap().map(Result::unwrap) {
            place(&bench.path(name).join(file.file_name()), std::fs::read(file.path()).unwrap());
        }
    }
    bench.write("text", std::fs::read(fixture("text")).unwrap());
    bench
}

struct Server {
    process: Child,
    /// Held open, so that the server can go on writing to it.
    log: BufReader<ChildStderr>,
    address: String,
}

struct Reply {
    status: u64,
    body: String,
}

impl Server {
    /// Returns once it is healthy.
    fn start(bench: &Bench, options: &str) -> Self {
        let mut process = bench.command(&format!("serve --port 0 {options}")).stderr(Stdio::piped()).spawn().unwrap();
        let log = BufReader::new(process.stderr.take().unwrap());
        let mut server = Self { process, log, address: String::new() };
        let mut logged = String::new();
        while !logged.contains("http://") {
            assert!(server.log.read_line(&mut logged).unwrap() > 0, "{logged}");
        }
        server.address = logged.split("http://").nth(1).unwrap().trim().into();
        for _ in 0..3000 {
            if server.send("GET", "/health", "").status == 200 {
                return server;
            }
            std::thread::sleep(Duration::from_millis(20));
        }
        panic!("the server never became healthy");
    }

    /// In HTTP/1.0, so that the reply is not cut into chunks and ends with the connection.
    fn send(&self, method: &str, path: &str, body: &str) -> Reply {
        let mut socket = TcpStream::connect(&self.address).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
        let headers = format!("Host: {}\r\nContent-Length: {}\r\n", self.address, body.len());
        socket.write_all(format!("{method} {path} HTTP/1.0\r\n{headers}\r\n{body}").as_bytes()).unwrap();
        let mut reply = String::new();
        socket.read_to_string(&mut reply).unwrap();
        let status = reply.split(' ').nth(1).unwrap().parse().unwrap();
        Reply { status, body: reply.split_once("\r\n\r\n").unwrap().1.into() }
    }

    fn stop(mut self) {
        signal(&self.process, "TERM");
        let mut logged = String::new();
        self.log.read_to_string(&mut logged).unwrap();
        assert!(self.process.wait().unwrap().success(), "{logged}");
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}
