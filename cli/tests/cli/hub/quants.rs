//! `plan --quants`.

use super::*;

const PLAN_QUANTS: &str = "plan -m owner/open --machine desktop -c 256 --quants";

/// A repository with a model, a larger one, and a file that is no GGUF.
fn site() -> Site {
    let site = Site::with_ggufs(&["m-Q8_0.gguf", "m-Q2_K.gguf"]);
    let larger = std::fs::read(TinyModel::qwen3_moe(2, true).save_gguf()).unwrap();
    site.hub().files.insert("F32/m-F32.gguf".into(), larger);
    site
}

#[test]
fn each_row_is_the_plan_of_its_file_or_says_why_there_is_none() {
    let site = site();
    let mut rows = site.bench.json(&format!("{PLAN_QUANTS} F32,Q5_K_M,q8_0,Q2_K,Q8_0 -o json"));
    assert_eq!(site.hub().sent, 2 * (256 << 10) + "m-Q2_K.gguf".len(), "only the starts of files are read");
    assert_eq!(rows.as_array().unwrap().len(), 4);
    assert!(rows[1]["error"].as_str().unwrap().contains("it has no Q5_K_M file"), "{}", rows[1]);
    assert!(rows[3]["error"].as_str().unwrap().contains("m-Q2_K.gguf"), "{}", rows[3]);
    let keys = |row: &Value| Vec::from_iter(row.as_object().unwrap().keys().cloned());
    assert_eq!(keys(&rows[1]), keys(&rows[0]));

    for (index, quant) in [(0, "F32"), (2, "q8_0")] {
        let row = rows[index].as_object_mut().unwrap();
        assert_eq!(row.remove("quant").unwrap(), quant);
        assert!(row.remove("error").unwrap().is_null() && row.remove("shortage").unwrap().is_null());
        // Of two models the last wins, and one plan is no list.
        let alone = site.bench.json(&format!("plan -m . -m owner/open:{quant} --machine desktop -c 256 -o json"));
        assert_eq!(rows[index], alone);
    }
    assert!(site.bench.json(&format!("{PLAN_QUANTS} F32 -o json")).is_array());
    for format in ["md", "csv"] {
        let table = site.bench.run(&format!("{PLAN_QUANTS} F32,Q5_K_M -o {format}")).out;
        assert!(table.contains("described and not measured") && table.contains("it has no Q5_K_M file"), "{table}");
    }
}

#[test]
fn a_file_that_does_not_fit_is_a_row_and_only_a_table_without_any_plan_fails() {
    let site = site();
    let rows = site.bench.json(&format!("{PLAN_QUANTS} F32 -dev cpu --ram-mib 0.5 -o json"));
    assert!(rows[0]["shortage"].as_str().unwrap().starts_with("does not fit"), "{rows}");

    let done = site.bench.attempt(&format!("{PLAN_QUANTS} F32,Q8_0 -ngl 99 --vram-mib 0.01"), Stdio::null());
    let rows = done.out.lines().filter(|line| line.starts_with('|') && line.contains("| gpu0 has 0.01 MiB to use"));
    assert!(rows.count() == 2 && done.out.contains("or raise --vram-mib"), "{}", done.out);
    assert!(done.status == 1 && done.err.contains("none of the files of owner/open"), "{}", done.err);
}

#[test]
fn only_a_hub_repository_has_quants() {
    let site = site();
    site.bench.assert_refused("plan -m tiny.gguf --quants Q8_0", 2, "give -m owner/repo");
    for mistyped in ["absent.gguf", "models/absent.gguf", "hf://owner/open"] {
        site.bench.assert_refused(&format!("plan -m {mistyped} --quants Q8_0"), 2, "is not the name of one");
    }
    site.bench.assert_refused(&format!("{PLAN_QUANTS} Q8_0 -hff m-Q8_0.gguf"), 2, "cannot be used with");
    site.bench.assert_refused(&format!("{PLAN_QUANTS} Q8_0,,F32"), 2, "as in Q4_K_M,Q8_0");
    let done = site.bench.run(&format!("{PLAN_QUANTS} F32 -m owner/open:Q8_0"));
    assert!(done.err.contains(":Q8_0 is not used") && !done.out.contains("Q8_0"), "{}{}", done.err, done.out);
}
