//! `score`: windows, base files and KL divergence.
//!
//! What is expected is worked out here from saved logits, by the rules and the layout in llama.cpp's
//! `tools/perplexity/perplexity.cpp` (`perplexity`, `kl_divergence` and the three `log_softmax`).

use crate::*;

const SCORE: &str = "score -m . -dev cpu -t 2 -ctk f32 -ctv f32";
const TEXT: &str = "It was a bright cold day in April, and the ferry left at nine.";
const WINDOW: usize = 16;
/// Positions 8 to 14 predict the tokens at 9 to 15.
const COUNTED: usize = 7;
const WINDOWS: usize = 3;
/// Two floats, and the 257 tokens' levels with one of padding.
const ROW_BYTES: usize = 8 + 2 * 258;
const ROWS_START: usize = 20 + 4 * WINDOW * WINDOWS;

fn with_text() -> Bench {
    let bench = Bench::new();
    bench.write("text", TEXT);
    bench
}

/// The ids of the text's whole windows.
fn ids() -> Vec<u32> {
    TEXT.bytes().take(WINDOW * WINDOWS).map(u32::from).collect()
}

/// One counted position.
struct Counted {
    log_probabilities: Vec<f64>,
    target: usize,
}

/// Every token's logits, from a run that scores these ids whole.
pub(crate) fn saved_logits(bench: &Bench, ids: &[u32], options: &str) -> Vec<Vec<f32>> {
    bench.write("saved.json", format!("{ids:?}"));
    bench.run(format!("{SCORE} --ids saved.json --save-logits saved {options}").trim_end());
    candle_core::safetensors::load(bench.path("saved"), &candle_core::Device::Cpu).unwrap()["logits"].to_vec2().unwrap()
}

/// Runs each window as a text of its own.
fn counted_positions(bench: &Bench, ids: &[u32], options: &str) -> Vec<Counted> {
    let mut positions = Vec::new();
    for window in ids.chunks(WINDOW) {
        let logits = saved_logits(bench, window, options);
        for position in WINDOW / 2..WINDOW - 1 {
            let row = || logits[position].iter().map(|&logit| f64::from(logit));
            let log_total = row().map(f64::exp).sum::<f64>().ln();
            let log_probabilities = row().map(|logit| logit - log_total).collect();
            positions.push(Counted { log_probabilities, target: window[position + 1] as usize });
        }
    }
    positions
}

fn losses(positions: &[Counted]) -> Vec<f64> {
    positions.iter().map(|position| -position.log_probabilities[position.target]).collect()
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

fn standard_error(values: &[f64]) -> f64 {
    let squares: Vec<f64> = values.iter().map(|value| value * value).collect();
    ((mean(&squares) - mean(values).powi(2)) / (values.len() - 1) as f64).sqrt()
}

#[track_caller]
fn assert_near(figure: &Value, expected: f64) {
    assert!((figure.as_f64().unwrap() / expected - 1.0).abs() < 1e-3, "{figure} is not {expected}");
}

/// A base file as llama-perplexity lays it out.
fn base_of(positions: &[Counted]) -> Vec<u8> {
    let mut bytes = b"_logits_".to_vec();
    for word in [WINDOW as u32, VOCABULARY as u32, WINDOWS as u32].into_iter().chain(ids()) {
        bytes.extend(word.to_le_bytes());
    }
    for Counted { log_probabilities, .. } in positions {
        let highest = log_probabilities.iter().copied().fold(f64::MIN, f64::max);
        let floor = log_probabilities.iter().copied().fold(0.0, f64::min).max(highest - 16.0);
        let step = (highest - floor) / 65535.0;
        bytes.extend((step as f32).to_le_bytes());
        bytes.extend((floor as f32).to_le_bytes());
        for log_probability in log_probabilities {
            bytes.extend((((log_probability - floor) / step).round() as u16).to_le_bytes());
        }
        bytes.extend([0, 0]);
    }
    bytes
}

#[test]
fn a_long_text_is_scored_by_the_second_halves_of_its_windows() {
    let bench = with_text();
    let losses = losses(&counted_positions(&bench, &ids(), ""));
    let perplexity = mean(&losses).exp();
    // The counted half starts within a step, with a step, and in a decode step.
    for micro_batch in [16, 5, 8, 1] {
        let figures = bench.json(&format!("{SCORE} -f text -c 16 -ub {micro_batch} -o json"));
        assert_near(&figures["perplexity"], perplexity);
        assert_near(&figures["perplexity_error"], perplexity * standard_error(&losses));
        assert_eq!([&figures["tokens"], &figures["chunks"]], [WINDOWS * COUNTED, WINDOWS]);
    }
    let first = bench.json(&format!("{SCORE} -f text -c 16 --chunks 1 -o json"));
    assert_near(&first["perplexity"], mean(&losses[..COUNTED]).exp());
}

#[test]
fn a_text_is_scored_whole_unless_it_is_too_long_or_windows_are_asked_for() {
    let bench = with_text();
    // The model's limit is 512.
    bench.write("long", "a".repeat(513));
    bench.write("special", "ab<end>cd\n");
    for (options, ending) in [
        ("-f text", " over 62 tokens\n"),
        ("-f text -c 62", " over 62 tokens\n"),
        ("-f text -c 61", " over 30 tokens, in 1 window of 61\n"),
        ("-f text -c 62 --chunks -1", " over 30 tokens, in 1 window of 62\n"),
        ("-f text -c 8 --chunks 99", " over 21 tokens, in 7 windows of 8\n"),
        ("-f text -c 62 --save-all-logits base", " in 1 window of 62\n"),
        ("-f text --chunks 1 --save-logits logits", " over 62 tokens\n"),
        ("-f long", " over 255 tokens, in 1 window of 512\n"),
        ("-f special", " over 6 tokens\n"),
        ("-f special -c 3", " in 3 windows of 3\n"),
        ("-f special -c 5", " in 1 window of 5\n"),
    ] {
        let out = bench.run(&format!("{SCORE} {options}")).out;
        assert!(out.starts_with("perplexity ") && out.ends_with(ending), "{options}: {out}");
    }
    bench.write("wrong.json", "[1, 2, 3, 999]");
    for (options, status, cause) in [
        ("-f text --chunks 1", 1, "62 tokens, fewer than one window of 512"),
        ("-f text -c 16 --save-logits logits", 1, "do not fit in the context of 16"),
        ("--ids wrong.json -c 4 --chunks 1", 1, "token 999 is beyond"),
        ("-f text -c 2", 2, "give -c 3 or more"),
        ("-f text --chunks 0", 2, "from 1 up"),
        ("-f text --kl-divergence", 2, "--kl-divergence-base"),
        ("--kl-divergence-base base", 2, "--file"),
        ("-f text --kl-divergence-base text", 1, "already an input"),
        ("-f text --kl-divergence-base base --save-logits logits", 2, "cannot be used with"),
        ("-f text --hellaswag", 2, "lm-evaluation-harness"),
        ("-f text --ppl-stride 8", 2, "do not overlap"),
    ] {
        bench.assert_refused(&format!("{SCORE} {options}"), status, cause);
    }
}

#[test]
fn each_window_starts_with_bos_but_the_base_keeps_the_texts_tokens() {
    const BOS: u32 = VOCABULARY as u32 - 1;
    let bench = with_text();
    bench.write("tokenizer_config.json", r#"{"add_bos_token": true, "bos_token": "<end>"}"#);
    let mut ids = [&[BOS], &ids()[..2 * WINDOW - 1]].concat();
    let figures = bench.json(&format!("{SCORE} -f text -c 16 --chunks 2 --kl-divergence-base base -o json"));
    let stored: Vec<u8> = ids.iter().flat_map(|id| id.to_le_bytes()).collect();
    assert!(std::fs::read(bench.path("base")).unwrap()[20..].starts_with(&stored));

    ids[WINDOW] = BOS;
    assert_near(&figures["perplexity"], mean(&losses(&counted_positions(&bench, &ids, ""))).exp());
    let again = bench.json(&format!("{SCORE} --kl-divergence-base base --kl-divergence -o json"));
    assert_eq!(again["perplexity"], figures["perplexity"]);
}

#[test]
fn the_base_is_laid_out_as_llama_perplexitys() {
    let bench = with_text();
    let expected = base_of(&counted_positions(&bench, &ids(), ""));
    bench.run(&format!("{SCORE} -f text -c 16 --kl-divergence-base base"));
    let written = std::fs::read(bench.path("base")).unwrap();
    assert_eq!(written.len(), expected.len());
    assert_eq!(written[..ROWS_START], expected[..ROWS_START]);
    for (row, expected) in written[ROWS_START..].chunks(ROW_BYTES).zip(expected[ROWS_START..].chunks(ROW_BYTES)) {
        for (&float, &expected) in row[..8].as_chunks().0.iter().zip(expected[..8].as_chunks().0) {
            assert_near(&f32::from_le_bytes(float).into(), f32::from_le_bytes(expected).into());
        }
        for (&level, &expected) in row[8..].as_chunks().0.iter().zip(expected[8..].as_chunks().0) {
            assert!(u16::from_le_bytes(level).abs_diff(u16::from_le_bytes(expected)) <= 1);
        }
    }
}

#[test]
fn divergence_and_the_other_figures_are_those_of_the_two_runs_logits() {
    let bench = with_text();
    let base = counted_positions(&bench, &ids(), "--rope-freq-base 50");
    let model = counted_positions(&bench, &ids(), "");
    bench.write("base", base_of(&base));
    let figures = bench.json(&format!("{SCORE} --kl-divergence --kl-divergence-base base -o json"));

    let top = |row: &[f64]| (0..row.len()).max_by(|&a, &b| row[a].total_cmp(&row[b]));
    let mut divergences = Vec::new();
    let mut same_top = Vec::new();
    let mut extra_losses = Vec::new();
    let mut squared_deltas = Vec::new();
    for (base, model) in base.iter().zip(&model) {
        let target = base.target;
        let [base, model] = [&base.log_probabilities, &model.log_probabilities];
        divergences.push(base.iter().zip(model).map(|(base, model)| base.exp() * (base - model)).sum::<f64>());
        same_top.push(f64::from(top(base) == top(model)));
        extra_losses.push(base[target] - model[target]);
        squared_deltas.push((model[target].exp() - base[target].exp()).powi(2));
    }
    assert_near(&figures["kl_divergence"], mean(&divergences));
    assert_near(&figures["kl_divergence_error"], standard_error(&divergences));
    assert_near(&figures["same_top"], mean(&same_top));
    assert_near(&figures["base_perplexity"], mean(&losses(&base)).exp());
    assert_near(&figures["perplexity_ratio"], mean(&extra_losses).exp());
    assert_near(&figures["log_perplexity_ratio_error"], standard_error(&extra_losses));
    assert_near(&figures["delta_p_rms"], mean(&squared_deltas).sqrt());
    divergences.sort_by(f64::total_cmp);
    for (percentile, index) in [("0", 0), ("50", 10), ("95", 19), ("100", 20)] {
        assert_near(&figures["kl_divergence_percentiles"][percentile], divergences[index]);
    }

    bench.write("other", TEXT.to_uppercase());
    let done = bench.run(&format!("{SCORE} --kl-divergence --kl-divergence-base base -f other -c 32"));
    assert!(done.out.contains("| same top token") && done.out.contains(" median |"), "{}", done.out);
    assert!(done.err.contains("not those of the text") && done.err.contains("windows have 16"), "{}", done.err);
}

#[test]
fn a_base_that_cannot_be_used_gets_its_cause_and_a_failed_run_leaves_the_old_one() {
    let bench = with_text();
    bench.run(&format!("{SCORE} -f text -c 16 --kl-divergence-base base"));
    let sound = std::fs::read(bench.path("base")).unwrap();
    let changed = |at: usize, bytes: &[u8]| [&sound[..at], bytes, &sound[at + bytes.len()..]].concat();
    let compare = format!("{SCORE} --kl-divergence --kl-divergence-base bad");
    for (bytes, cause) in [
        (Vec::new(), "not a base file"),
        (TEXT.into(), "not a base file"),
        (sound[..12].to_vec(), "cut off within its header"),
        (sound[..30].to_vec(), "cut off: it has 30 bytes"),
        ([&sound[..], &[0]].concat(), "its header describes"),
        (changed(8, &[0xff; 4]), "windows of 4294967295 tokens"),
        (changed(16, &[0xff; 4]), "it is cut off"),
        (changed(12, &258u32.to_le_bytes()), "its vocabulary has 258 tokens, and this model's 257"),
        (changed(24, &300u32.to_le_bytes()), "token 300 is beyond"),
        (changed(ROWS_START, &f32::NAN.to_le_bytes()), "in window 1 do not add up"),
        (changed(ROWS_START + COUNTED * ROW_BYTES, &[0; ROW_BYTES]), "in window 2 do not add up"),
        (sound[..sound.len() - 1].to_vec(), "--chunks 2 takes the windows that are whole"),
    ] {
        bench.write("bad", bytes);
        bench.assert_refused(&compare, 1, cause);
    }
    assert_eq!(bench.json(&format!("{compare} --chunks 2 -o json"))["same_top"], 1.0);

    bench.write("wrong.json", "[1, 2, 3, 999]");
    bench.assert_refused(&format!("{SCORE} --ids wrong.json -c 4 --kl-divergence-base base"), 1, "999");
    assert!(std::fs::read(bench.path("base")).unwrap() == sound);
}

/// llama.cpp drops a file's last line break (`-f` in `common/arg.cpp`) before it reads the escapes.
#[test]
fn escapes_are_read_only_when_asked_for_and_after_the_last_line_break_is_dropped() {
    let bench = Bench::new();
    bench.write("text", r"a\tb\n");
    let tokens_of_base = |options: &str| -> Vec<u8> {
        bench.run(&format!("{SCORE} -f text -c 4 --kl-divergence-base base{options}"));
        std::fs::read(bench.path("base")).unwrap()[20..36].iter().step_by(4).copied().collect()
    };
    assert_eq!(tokens_of_base(""), br"a\tb");
    assert_eq!(tokens_of_base(" -e"), b"a\tb\n");
    assert_eq!(bench.json("tokenize -m . -f text"), serde_json::json!(br"a\tb\n"));
    assert_eq!(bench.json("tokenize -m . -f text -e"), serde_json::json!(b"a\tb\n"));

    bench.write("text", r"\xc3");
    assert!(bench.run("tokenize -m . -f text -e").err.contains("no whole UTF-8 characters"));
}

#[test]
fn a_whole_text_gets_a_context_that_cannot_shrink_below_it() {
    let bench = Bench::new();
    bench.write("text", "a".repeat(1025));
    // The options raise the model's limit to 2,048.
    let done = bench.run(&format!("{SCORE} -f text --rope-scaling yarn --rope-scale 4"));
    assert!(done.out.ends_with(" over 1025 tokens\n") && done.err.contains("context 1025"), "{}", done.err);
}

#[test]
fn a_dash_is_not_taken_for_the_name_of_a_base() {
    Bench::new().assert_refused("score -m . -f config.json --kl-divergence-base -", 2, "/dev/stdin");
}
