//! Models that are in the cache already.

use std::time::UNIX_EPOCH;

use serde_json::json;

use super::mock::{Reply, sha256};
use super::*;

const REPO: &str = "hf/hub/models--owner--open";

impl Site {
    fn forget_receipts(&self) {
        std::fs::remove_dir_all(self.bench.path("cache/verified")).unwrap();
    }

    fn snapshot(&self) -> PathBuf {
        self.bench.path(REPO).join("snapshots").join(&self.hub().commit)
    }
}

#[test]
fn a_model_that_was_downloaded_needs_no_hub() {
    let mut site = Site::new();
    site.assert_answers("owner/open");
    site.hub().log.clear();
    site.assert_answers("owner/open");
    site.bench.run(&format!("{TOKENIZE} owner/open"));
    assert!(site.hub().log.is_empty());

    site.forget_receipts();
    site.hub().faults.once = vec![("/tree/", Reply::new(404))];
    site.assert_answers("owner/open");
    assert_eq!(site.hub().log.len(), 1);

    site.set("HF_HUB_OFFLINE", "1");
    site.assert_answers("owner/open");
    site.assert_refused("owner/gated", "HF_HUB_OFFLINE");
    assert_eq!(site.hub().log.len(), 1);

    site.set("HF_HUB_OFFLINE", "0");
    site.set("HF_HUB_DOWNLOAD_TIMEOUT", "1");
    let _silenced = site.hub();
    site.assert_answers("owner/open");
}

#[test]
fn text_files_alone_serve_a_tokenizer_offline() {
    let mut site = Site::new();
    let ids = site.bench.run(&format!("{TOKENIZE} owner/open")).out;
    site.forget_receipts();
    site.set("HF_HUB_OFFLINE", "1");
    assert_eq!(site.bench.run(&format!("{TOKENIZE} owner/open")).out, ids);
    site.assert_refused("owner/open", "it has no model.safetensors");
}

#[test]
fn the_choice_is_the_same_offline_after_the_repository_has_moved_on() {
    let mut site = Site::with_ggufs(&["Q4_K_M/m-Q4_K_M.gguf", "m-Q8_0.gguf", "mmproj-F16.gguf", "mtp-m-Q4_K_M.gguf"]);
    site.assert_scores("owner/open");
    site.hub().commit = "b".repeat(40);
    site.assert_refused("owner/open:Q8_0", "m-Q8_0.gguf");
    assert!(site.snapshot().join("m-Q8_0.gguf").exists());

    site.forget_receipts();
    site.set("HF_HUB_OFFLINE", "1");
    site.assert_scores("owner/open");
    site.assert_scores("owner/open:q4_k_m");
    assert_eq!(site.planned_weights("owner/open"), site.planned_weights("tiny.gguf"));
}

#[test]
fn a_damaged_file_is_refused_offline_and_replaced_online() {
    let mut site = Site::new();
    site.assert_answers("owner/open");
    std::fs::write(site.snapshot().join(WEIGHTS), "damaged").unwrap();
    site.set("HF_HUB_OFFLINE", "1");
    site.assert_refused("owner/open", "does not match its hash");
    site.set("HF_HUB_OFFLINE", "0");
    site.assert_answers("owner/open");
}

/// Without links, `_create_symlink` in huggingface_hub's `file_download.py` moves each blob into the snapshot.
#[test]
fn a_cache_without_links_is_used_offline_and_online() {
    let mut site = Site::new();
    let snapshot = site.snapshot();
    std::fs::create_dir_all(&snapshot).unwrap();
    for (name, bytes) in &site.hub().files {
        std::fs::write(snapshot.join(name), bytes).unwrap();
    }
    for offline in ["1", "0"] {
        site.set("HF_HUB_OFFLINE", offline);
        site.assert_answers("owner/open");
    }
    assert_eq!(site.hub().sent, 0);
}

#[test]
fn llama_cpps_variables_name_the_hub_and_the_cache() {
    let mut site = Site::new();
    site.assert_answers("owner/open");
    let url = site.hub().url.clone();
    site.set("HF_ENDPOINT", format!("{url}/elsewhere"));
    site.set("MODEL_ENDPOINT", format!("{url}/"));
    site.set("LLAMA_CACHE", "llama");
    site.forget_receipts();
    site.assert_answers("owner/open");
    site.assert_weights_were_sent_once();
    site.assert_answers("owner/old");
    assert!(site.bench.path("llama/models--owner--old").exists());
}

/// The receipt's name and fields are those that commit c28e2c0 writes.
#[test]
fn a_receipt_of_the_first_release_still_counts() {
    let site = Site::new();
    let weights = site.bench.path(WEIGHTS);
    let metadata = weights.metadata().unwrap();
    let modified = metadata.modified().unwrap().duration_since(UNIX_EPOCH).unwrap();
    let modified = json!({"secs_since_epoch": modified.as_secs(), "nanos_since_epoch": modified.subsec_nanos()});
    let stamp = json!({"path": weights, "size": metadata.len(), "modified": modified});
    let receipt = json!({"version": 1, "model": site.bench.folder.path(), "files": [stamp]});
    let identity = format!("owner/open\0Everything\0{}", site.bench.path("hf").join("hub").display());
    std::fs::create_dir_all(site.bench.path("cache/verified")).unwrap();
    site.bench.write(&format!("cache/verified/{}.json", &sha256(identity.as_bytes())[..24]), receipt.to_string());
    site.assert_answers("owner/open");
    assert!(site.hub().log.is_empty());
}

/// Earlier versions downloaded `model.safetensors`, whatever the configuration named.
#[test]
fn a_receipt_does_not_count_without_the_weights_that_the_configuration_names() {
    let site = Site::new();
    let mut config = read_json(&site.bench.path("config.json"));
    config["transformers_weights"] = "tuned.safetensors".into();
    let weights = site.hub().files.insert(WEIGHTS.into(), b"other weights".into()).unwrap();
    site.hub().files.insert("tuned.safetensors".into(), weights);
    site.hub().files.insert("config.json".into(), config.to_string().into());
    site.bench.run(&format!("{TOKENIZE} owner/open"));
    let receipt = json!({"version": 1, "model": site.snapshot(), "files": []});
    let identity = format!("owner/open\0Everything\0{}", site.bench.path("hf").join("hub").display());
    site.bench.write(&format!("cache/verified/{}.json", &sha256(identity.as_bytes())[..24]), receipt.to_string());
    site.assert_answers("owner/open");
}
