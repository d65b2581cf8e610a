//! A server whose experts stay on disk.

use std::fs::{self, File};
use std::time::SystemTime;

use super::*;
use crate::disk::ram_cache;

fn start(bench: &Bench) -> Server {
    Server::start(bench, &format!("-m . -dev cpu -t 1 --spec-type none {} --ram-cache-policy lru", ram_cache(12)))
}

#[test]
fn the_routes_show_the_ram_cache_and_count_what_the_request_did() {
    let bench = Bench::new();
    let server = start(&bench);
    let own = server.chat(json!({})).json()["cache"].take();
    let count = |phase: &str, name: &str| own[phase][name].as_u64().unwrap();

    let ram_cache = server.get("/v1/cache")["ram_cache"].take();
    assert!(ram_cache["policy"] == "lru" && ram_cache["slots"] == 12 && ram_cache["experts"] == 24, "{ram_cache}");
    let hit_rate = count("decode", "ram_hits") as f64 / (39 * LAYERS * TOP_K) as f64;
    assert!((ram_cache["hit_rate"].as_f64().unwrap() - hit_rate).abs() < 1e-12, "{ram_cache}");
    assert_eq!(server.get("/page/cache")["ram_cache"], ram_cache);
    assert_eq!(server.get("/props")["disk_tier"]["slots"], 12);
    let reads = count("decode", "disk_reads") + count("prefill", "disk_reads");
    server.wait_for_metric(&format!("hotseat_disk_reads_total {reads}"));
}

#[test]
fn a_file_that_is_cut_short_or_rewritten_fails_requests_and_not_the_server() {
    let bench = Bench::new();
    let server = start(&bench);
    let want = content(&server.chat(json!({})));
    let path = bench.path("model.safetensors");
    let whole = fs::read(&path).unwrap();
    let assert_names_file_and_tensor = |reply: Reply| {
        reply.assert_refused(500, "model.safetensors");
        reply.assert_refused(500, "block_sparse_moe.experts.");
    };

    File::options().write(true).open(&path).unwrap().set_len(100).unwrap();
    assert_names_file_and_tensor(server.chat(json!({})));
    // The model cannot be loaded again either.
    server.chat(json!({})).assert_refused(500, "model.safetensors");
    assert_eq!(server.send("GET /health", "", "").status, 200);
    fs::write(&path, &whole).unwrap();
    assert_eq!(content(&server.chat(json!({}))), want);

    // The same length, and a time that differs however coarse the file system's clock is.
    fs::write(&path, &whole).unwrap();
    File::options().write(true).open(&path).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    assert_names_file_and_tensor(server.chat(json!({})));
    assert_eq!(content(&server.chat(json!({}))), want);
    server.stop();
}
