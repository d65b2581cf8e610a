//! Whole studies of a trace that is short enough to replay on paper.

use std::io::{Cursor, ErrorKind};
use std::sync::Mutex;

use hotseat_cache_policies::Registry;
use hotseat_cache_policies::timing::Machine;
use hotseat_cache_policies::trace::Trace;
use serde_json::{Value, json};

use crate::table::Row;
use crate::{Breakdown, Design, Error, PROVENANCE_COLUMNS, Progress, Source, Study, export};

/// One layer of four experts at top-1, with no weights. The first request uses 0, 1 and 0, and the second 2, 1 and 0.
///
/// LRU misses all six accesses with one slot, all but the third with two slots, and each expert once with three.
/// Belady, with two slots, does not admit 2, and so misses each expert once.
pub(crate) fn trace(expert_bytes: u64) -> Trace {
    let header = json!({
        "format": "hotseat-trace", "version": 1, "layers": 1, "experts": 4, "top_k": 1, "expert_bytes": [expert_bytes],
    });
    let mut text = format!("{header}\n");
    for (request, expert) in [(0, 0), (0, 1), (0, 0), (1, 2), (1, 1), (1, 0)] {
        text += &format!("{}\n", json!({"request": request, "phase": "decode", "experts": [[[expert]]]}));
    }
    Trace::read(text.as_bytes()).unwrap()
}

pub(crate) fn design(policies: Option<&str>, sizes: Option<&str>) -> Design {
    Design::new(&Registry::builtin(), policies, sizes).unwrap()
}

pub(crate) fn study(policies: &str, sizes: &str) -> Study {
    design(Some(policies), Some(sizes)).run(&trace(1 << 20), Source::named("paper"), |_| ()).unwrap()
}

pub(crate) fn column(rows: &[Row], name: &str) -> Vec<Value> {
    rows.iter().map(|row| row[name].clone()).collect()
}

#[test]
fn rows_keep_the_order_given_and_end_with_their_provenance() {
    let study = study("belady,lru", "2,1");
    let rows = study.rows(None);
    assert_eq!(column(&rows, "policy"), ["belady", "belady", "lru", "lru"]);
    assert_eq!(column(&rows, "misses"), [3, 4, 5, 6]);
    let names: Vec<&str> = rows[0].keys().map(String::as_str).collect();
    assert!(names.ends_with(&PROVENANCE_COLUMNS[1..]), "{names:?}");
}

#[test]
fn a_breakdown_divides_the_counts() {
    let study = study("lru", "2");
    assert_eq!(column(&study.rows(Some(Breakdown::Layer)), "misses"), [5]);
    assert_eq!(column(&study.rows(Some(Breakdown::Request)), "misses"), [2, 3]);
    assert_eq!(column(&study.rows(Some(Breakdown::Time)), "misses"), [1, 1, 0, 1, 1, 1]);
}

#[test]
fn without_sizes_there_are_no_bytes_and_no_predictions() {
    let study = design(Some("lru"), Some("2")).run(&trace(1), Source::named("paper"), |_| ()).unwrap();
    let row = &study.rows(None)[0];
    assert_eq!(row["miss_bytes"], Value::Null);
    assert!(!row.contains_key("predicted_ts_cpu"));
    assert!(!study.markdown().contains("Predicted"));
}

#[test]
fn defaults_that_do_not_suit_are_left_out_and_every_step_is_told() {
    #[derive(Default)]
    struct Heard {
        left_out: Vec<String>,
        promised: u64,
        replayed: u64,
    }
    let heard = Mutex::new(Heard::default());
    let listen = |progress: Progress| {
        let mut heard = heard.lock().unwrap();
        match progress {
            Progress::LeftOut(reason) => heard.left_out.push(reason.to_string()),
            Progress::Started { steps } => heard.promised = steps,
            Progress::Replayed { steps } => heard.replayed += steps,
            Progress::UncachedLayers { .. } => panic!("the only layer has a pool"),
            Progress::UnusedMachine => panic!("no machine was given"),
            Progress::UnusedRam { .. } => panic!("the run had no RAM cache"),
            Progress::WithoutSignal { .. } => panic!("policies that lack a signal are left out"),
        }
    };
    let study = design(None, None).run(&trace(1 << 20), Source::named("paper"), listen).unwrap();

    // 10% and 15% of four experts are less than one, `router-score` needs weights, and three policies need signals.
    let heard = heard.into_inner().unwrap();
    assert_eq!(heard.left_out.len(), 4, "{:?}", heard.left_out);
    let slots: Vec<usize> = study.layouts().iter().map(|layout| layout.geometry.slots()).collect();
    assert_eq!(slots, [1, 1, 2, 3]);
    let replays = (Registry::builtin().kinds().len() - 4) * slots.len();
    assert_eq!(heard.promised, 6 * replays as u64);
    assert_eq!(heard.replayed, heard.promised);
}

#[test]
fn what_was_named_must_suit() {
    let run = |design: &Design| design.run(&trace(1 << 20), Source::named("paper"), |_| ()).unwrap_err();
    assert!(run(&design(Some("router-score"), None)).to_string().contains("weights"));
    assert!(run(&design(None, Some("10%"))).to_string().contains("top-k"));

    let mut all_warmup = design(None, None);
    all_warmup.settings.warmup = 6;
    assert!(matches!(run(&all_warmup), Error::LongWarmup { steps: 6 }));

    let too_many = Design::new(&Registry::builtin(), None, Some("1-10000"));
    assert!(matches!(too_many, Err(Error::TooManyReplays)));
}

#[test]
fn an_expert_too_large_for_libcachesim_is_refused_with_the_remedy() {
    let trace = trace(1 << 32);
    let error = export::oracle_general(&trace, Vec::new()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    assert!(error.to_string().contains("is 4294967296; export to .npz"), "{error}");
    export::numpy(&trace, Cursor::new(Vec::new())).unwrap();
}

/// One step that yields two tokens. Its sampled token, accepted draft and rejected draft each use an expert of 1 GB.
fn drafted_trace() -> Trace {
    let lines = [
        r#"{"format":"hotseat-trace","version":1,"layers":1,"experts":4,"top_k":1,"expert_bytes":[1000000000]}"#,
        r#"{"phase":"decode","requests":[0,0,0],"verdicts":["sampled","accepted","rejected"],"experts":[[[0]],[[1]],[[2]]]}"#,
    ];
    Trace::read((lines.join("\n") + "\n").as_bytes()).unwrap()
}

#[test]
fn speeds_count_kept_tokens_and_pay_for_rejected_drafts() {
    let mut design = design(Some("lru"), Some("1"));
    design.machine = Some(Machine::new(22e9, 50e9, 400e9, 10e-3));
    let run = |design: &Design| design.run(&drafted_trace(), Source::named("paper"), |_| ()).unwrap();

    // The CPU takes 60 ms for 3 GB of misses, and the rest of the step 10 ms: two tokens in 70 ms.
    let drafted = run(&design);
    let row = &drafted.rows(None)[0];
    assert_eq!([&row["tokens"], &row["drafted"], &row["accepted"]], [2, 2, 1]);
    assert_eq!(row["predicted_ts_cpu"], 28.571);
    assert_eq!(row["machine"], "link 22, CPU 50 and GPU 400 GB/s, rest 10 ms");
    let markdown = drafted.markdown();
    assert!(markdown.contains("yielding 2 tokens, with 1 of 2 drafts accepted;"), "{markdown}");
    assert!(markdown.contains("With no cache: 28.6."), "{markdown}");

    // If a token on its own uses 0.5 GB, the step takes 30 + 10 ms.
    design.token_bytes = Some(500_000_000);
    assert_eq!(run(&design).rows(None)[0]["predicted_ts_cpu"], 50.0);

    assert!(!study("lru", "1").rows(None)[0].contains_key("drafted"));
}

#[test]
fn an_export_for_numpy_marks_drafts() {
    let mut file = Cursor::new(Vec::new());
    export::numpy(&drafted_trace(), &mut file).unwrap();
    let mut archive = zip::ZipArchive::new(file).unwrap();
    let mut flags = |name| npyz::NpyFile::new(archive.by_name(name).unwrap()).unwrap().into_vec::<bool>().unwrap();
    assert_eq!(flags("draft.npy"), [false, true, true]);
    assert_eq!(flags("kept.npy"), [true, true, false]);
}
