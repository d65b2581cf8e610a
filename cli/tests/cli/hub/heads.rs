//! A prediction head that is published beside its model.

use super::*;

const HEAD: &str = "MTP/mtp-m-Q8_0.gguf";
/// It downloads all that a run does, and needs no tokenizer.
const SCORE: &str = "score -dev cpu --ids ids.json -hf owner/open";

fn site_with_head() -> Site {
    let site = Site::new();
    let mut model = TinyModel::recorded_with_head("qwen3_5_moe_text").0.to_gguf_with_head();
    let head = model.split_off_head();
    let files = [("m-Q4_K_M.gguf", model), (HEAD, head)];
    site.hub().files = files.map(|(name, file)| (name.into(), std::fs::read(file.save()).unwrap())).into();
    site.bench.write("ids.json", "[1, 2, 3]");
    site
}

fn planned_sources(site: &Site, options: &str) -> usize {
    site.bench.json(&format!("{PLAN} owner/open{options}"))["drafts"]["sources"].as_array().unwrap().len()
}

#[test]
fn it_is_planned_for_from_its_header_fetched_when_it_is_needed_and_then_found_without_the_hub() {
    let mut site = site_with_head();
    site.bench.run(SCORE);
    assert!(!site.hub().log.iter().any(|request| request.line.contains("mtp-")));
    assert_eq!(planned_sources(&site, " --offline"), 1);
    assert_eq!(planned_sources(&site, ""), 2);

    site.bench.run(&format!("{SCORE} --save-draft-logits d"));
    site.hub().log.clear();
    assert_eq!(planned_sources(&site, ""), 2);
    assert!(site.hub().log.is_empty());

    // Without receipts, it is found in the hub's cache.
    site.set("HOTSEAT_CACHE", site.bench.path("other").to_str().unwrap());
    assert_eq!(planned_sources(&site, " --offline"), 2);
}

#[test]
fn the_hub_is_asked_for_a_missing_one_once_unless_the_head_is_named() {
    let mut site = site_with_head();
    // A receipt must not depend on how the cache folder is spelt.
    site.set("HOTSEAT_CACHE", "cache");
    let head = site.hub().files.remove(HEAD).unwrap();
    site.bench.run(SCORE);
    assert_eq!(planned_sources(&site, ""), 1);

    site.hub().files.insert(HEAD.into(), head);
    site.hub().log.clear();
    assert_eq!(planned_sources(&site, ""), 1);
    assert!(site.hub().log.is_empty());
    assert_eq!(planned_sources(&site, " --spec-type draft-mtp,ngram-mod"), 2);
}

#[test]
fn a_model_starts_without_one_that_is_damaged_or_out_of_reach() {
    let site = site_with_head();
    site.bench.run(SCORE);
    site.hub().files.insert(HEAD.into(), b"no GGUF file".into());
    let plan = format!("{PLAN} owner/open");
    assert!(site.bench.run(&plan).err.contains("going on without a prediction head"));
    // A download that fails is not tried again at every start.
    site.bench.assert_refused(&format!("{SCORE} --save-draft-logits d"), 1, "going on without a prediction head");
    site.hub().log.clear();
    assert!(site.bench.run(&plan).err.contains("going on without a prediction head"));
    assert!(site.hub().log.is_empty());

    let site = site_with_head();
    site.bench.run(SCORE);
    site.hub().faults.once.push(("tree", Reply::rate_limited(100)));
    assert!(site.bench.run(&plan).err.contains("going on without a prediction head"));
}

#[test]
fn one_from_a_later_commit_leaves_the_branch_with_the_model() {
    let site = site_with_head();
    site.bench.run(SCORE);
    let first = std::mem::replace(&mut site.hub().commit, "b".repeat(40));
    site.bench.run(&format!("{SCORE} --save-draft-logits d"));
    let branch = site.bench.path("hf/hub/models--owner--open/refs/main");
    assert_eq!(std::fs::read_to_string(branch).unwrap(), first);
}
