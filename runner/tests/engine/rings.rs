//! Sliding windows that keep only a ring, against the same model with whole caches.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use hotseat_runner::{Runner, Sequence};

use crate::sequences::{ids, load_runner, load_runner_with};
use crate::spy::Controls;
use crate::*;

const CONTEXT: usize = 600;
const MICRO_BATCH: usize = 16;
/// Either window and 64 more positions, in whole blocks of 64.
const RING: usize = 128;
/// Each has sliding layers and a layer that sees everything.
const WINDOWS: [(&str, usize); 2] = [("gpt_oss", 7), ("qwen2", 9)];

/// Some positions of one of many texts.
fn stretch(text: usize, positions: Range<usize>) -> Vec<u32> {
    positions.map(|at| ((at * at * 7 + 3 + 101 * text) % VOCABULARY) as u32).collect()
}

/// Every layer slides over 9 positions.
fn sliding_mixtral() -> TinyModel {
    let mut model = TinyModel::mixtral();
    model.config["sliding_window"] = 9.into();
    model
}

fn windowed(device: &str, swa_full: bool) -> Options {
    let mut options = options(device, MICRO_BATCH);
    options.context = Some(CONTEXT);
    options.swa_full = swa_full;
    options
}

struct Side {
    runner: Runner,
    sequence: Sequence,
}

impl Side {
    fn new(mut runner: Runner) -> Self {
        Self { sequence: runner.new_sequence(CONTEXT).unwrap(), runner }
    }

    fn prefill(&mut self, tokens: &[u32]) -> Result<Vec<f32>, Error> {
        Ok(self.runner.prefill(&mut self.sequence, &ids(tokens))?.to_vec1()?)
    }
}

/// A sequence with rings and one without, which are given the same tokens on the same device.
struct Pair {
    rings: Side,
    whole: Side,
    window: usize,
    case: String,
    is_exact: bool,
    /// Each stretch comes from another text, so that what an earlier one left in a slot cannot pass for it.
    stretches: usize,
}

impl Pair {
    fn new(model: &TinyModel, window: usize, device: &str, plugins: &Plugins) -> Self {
        let family = &model.config["model_type"];
        let rings = Side::new(load_runner_with(model, plugins, &windowed(device, false)));
        assert!(rings.runner.plan().to_string().contains("sliding layers keep 128 positions"));
        let whole = Side::new(load_runner(model, &windowed(device, true)));
        Self { rings, whole, window, case: format!("{family} on {device}"), is_exact: device == "cpu", stretches: 0 }
    }

    /// Both families on the CPU, and one on each GPU.
    fn all() -> impl Iterator<Item = Self> {
        let on_cpu = WINDOWS.map(|model| (model, "cpu".to_owned()));
        let on_gpus = gpus().into_iter().map(|gpu| (WINDOWS[0], gpu));
        on_cpu
            .into_iter()
            .chain(on_gpus)
            .map(|((family, window), device)| Self::new(&TinyModel::recorded(family).0, window, &device, &plugins()))
    }

    #[track_caller]
    fn extend_to(&mut self, len: usize) {
        self.stretches += 1;
        let tokens = stretch(self.stretches, self.rings.sequence.tokens().len()..len);
        let got = self.rings.prefill(&tokens).unwrap();
        let want = self.whole.prefill(&tokens).unwrap();
        assert!(!self.is_exact || got == want, "{} at {len}", self.case);
        assert_close(&[got], &[want], (&self.case, len));
    }

    /// Asks for a cut to `len`, expects to be left with `left` tokens, and checks the next one's logits.
    #[track_caller]
    fn cut(&mut self, len: usize, left: usize) {
        assert_eq!(self.rings.sequence.truncate(len), left, "{}", self.case);
        assert_eq!(self.whole.sequence.truncate(left), left);
        self.extend_to(left + 1);
    }

    /// The shortest length whose window is still there once `written` positions have been.
    fn earliest_cut(&self, written: usize) -> usize {
        written - RING + self.window - 1
    }

    fn snapshot(&mut self) {
        self.rings.runner.snapshot(&mut self.rings.sequence).unwrap();
    }

    /// Goes on in a restored copy.
    fn save_and_restore(&mut self) {
        let saved = self.rings.runner.save(&self.rings.sequence).unwrap();
        self.rings.sequence = self.rings.runner.restore(&saved, CONTEXT).unwrap();
    }
}

#[test]
fn a_ring_is_cut_exactly_until_its_window_is_overwritten() {
    for mut pair in Pair::all() {
        pair.extend_to(RING);
        pair.cut(1, 1);
        for len in [120, 127, 128, 129, 130, 135, 250, 259, 300] {
            pair.extend_to(len);
        }
        let earliest = pair.earliest_cut(300);
        pair.cut(250, 250);
        pair.cut(earliest, earliest);
        // The sequence is shorter now, but what it once overwrote is still lost.
        pair.cut(earliest - 1, 0);
        pair.extend_to(50);
        pair.cut(20, 20);
    }
}

#[test]
fn a_ring_goes_further_back_to_a_snapshot() {
    for mut pair in Pair::all() {
        for len in [40, 150, 230] {
            pair.extend_to(len);
            pair.snapshot();
        }
        // An exact cut drops the snapshot of tokens that are gone.
        pair.cut(220, 220);
        pair.extend_to(400);
        pair.cut(240, 150);
        // That snapshot has the block from position 128 on, and nothing earlier.
        pair.cut(127 + pair.window, 127 + pair.window);
        pair.cut(126 + pair.window, 40);
        pair.cut(3, 3);
    }
}

#[test]
fn a_restored_ring_reaches_back_only_as_far_as_was_saved() {
    for mut pair in Pair::all() {
        pair.extend_to(30);
        pair.snapshot();
        pair.extend_to(220);
        pair.save_and_restore();
        pair.extend_to(221);
        pair.cut(191 + pair.window, 191 + pair.window);
        pair.cut(190 + pair.window, 30);

        // A sequence that has yet to be set from its snapshot is saved with that snapshot's windows.
        pair.extend_to(200);
        assert_eq!(pair.rings.sequence.truncate(35), 30);
        pair.save_and_restore();
        pair.cut(30, 30);

        // The start of the saved block had been overwritten before the cut, and stays lost.
        pair.extend_to(270);
        let earliest = pair.earliest_cut(270);
        pair.cut(earliest, earliest);
        pair.save_and_restore();
        pair.cut(earliest, earliest);
        pair.cut(earliest - 1, 30);
    }
}

#[test]
fn what_a_failed_step_may_have_written_counts_as_overwritten() {
    let controls = Arc::new(Controls { saves: true, ..Controls::default() });
    let mut pair = Pair::new(&sliding_mixtral(), 9, "candle0", &controls.plugins());
    pair.extend_to(150);
    controls.fails_one_submit.store(true, Ordering::Relaxed);
    assert!(pair.rings.prefill(&stretch(0, 0..MICRO_BATCH)).is_err());
    pair.extend_to(151);
    let earliest = pair.earliest_cut(150 + MICRO_BATCH);
    pair.cut(earliest, earliest);
    pair.cut(earliest - 1, 0);

    // Several micro-batches are under way at once, and may have gone right round the ring.
    pair.extend_to(20);
    pair.snapshot();
    pair.extend_to(30);
    controls.fails_one_submit.store(true, Ordering::Relaxed);
    assert!(pair.rings.prefill(&stretch(0, 0..200)).is_err());
    assert!(matches!(pair.rings.prefill(&[1]), Err(Error::StateLost)));
    pair.cut(30, 20);
}

#[test]
fn a_back_end_that_cannot_save_gets_no_rings() {
    let model = sliding_mixtral();
    let mut engine = try_load(&model, &Arc::<Controls>::default().plugins(), &windowed("cpu", false)).unwrap();
    engine.prefill(&stretch(0, 0..300)).unwrap();
    engine.snapshot().unwrap();
    assert_eq!(engine.truncate(10), 10);
}

#[test]
fn a_conversation_reuses_its_prefix_after_long_replies() {
    let system = stretch(0, 0..150);
    let first_turn = [system.clone(), stretch(1, 150..200)].concat();
    // The template drops the reply's thought, and the two tokens that opened it.
    let second_turn = [&first_turn[..198], &stretch(2, 198..260)].concat();
    let [other, yet_another] = [3, 4].map(|text| [system.clone(), stretch(text, 150..180)].concat());
    let [shorter, as_short] = [5, 6].map(|text| [&system[..140], &stretch(text, 140..170)].concat());
    // Each prompt, the length of its reply, and the tokens that are not run again.
    let turns = [
        (&first_turn, 140, 0),
        (&first_turn, 140, 196),
        (&second_turn, 20, 196),
        (&second_turn, 20, 259),
        (&other, 140, 0),
        (&yet_another, 1, 150),
        // The ring still reaches this shorter prefix, and must come back to it after the next long reply too.
        (&shorter, 140, 140),
        (&as_short, 1, 140),
    ];
    for (family, _) in WINDOWS {
        let (model, _) = TinyModel::recorded(family);
        let mut rings = load(&model, &windowed("cpu", false));
        let mut whole = load(&model, &windowed("cpu", true));
        for (turn, (prompt, reply, reused)) in turns.into_iter().enumerate() {
            let mut sampler = Sampler::new(Sampling::default(), turn as u64);
            let generation = rings.generate(prompt, &mut sampler).unwrap();
            let got = generation.logits().to_vec1().unwrap();
            assert_eq!(generation.take(reply).map(Result::unwrap).count(), reply);
            assert_eq!(rings.take_stats().timings().cache_n, reused, "{family}, turn {turn}");
            whole.truncate(0);
            assert_close(&[got], &[whole.prefill(prompt).unwrap().to_vec1().unwrap()], (family, turn));
        }
    }
}

#[test]
fn a_system_prompt_stays_reusable_after_a_request_that_shares_less() {
    let system = stretch(0, 0..150);
    for family in ["gpt_oss", "qwen3_5_moe_text"] {
        let mut engine = load(&TinyModel::recorded(family).0, &windowed("cpu", false));
        let mut reused_by = |prompt: &[u32]| {
            engine.generate(prompt, &mut Sampler::new(Sampling::default(), 0)).unwrap();
            engine.take_stats().timings().cache_n
        };
        reused_by(&[&system[..20], &stretch(9, 20..40)].concat());
        // Each turn goes right round the ring, and there are more turns than recent snapshots.
        let first_turns = [1, 2, 3, 4].map(|text| {
            let conversation = [system.clone(), stretch(text, 150..CONTEXT)].concat();
            [160, 270, 380, 490, 600].map(|end| reused_by(&conversation[..end]))[0]
        });
        assert_eq!(first_turns[2..], [150, 150], "{family}");
    }
}

#[test]
fn windows_are_copied_only_when_they_are_about_to_be_overwritten() {
    let controls = Arc::new(Controls { saves: true, ..Controls::default() });
    let mut engine = try_load(&sliding_mixtral(), &controls.plugins(), &windowed("cpu", false)).unwrap();
    let saved_states = || controls.saved_states.swap(0, Ordering::Relaxed);
    let _while_loading = saved_states();
    let mut sampler = Sampler::new(Sampling::default(), 0);
    let mut generation = engine.generate(&stretch(0, 0..200), &mut sampler).unwrap();
    generation.nth(100).unwrap().unwrap();
    assert_eq!(saved_states(), 0);
    generation.nth(200).unwrap().unwrap();
    assert_eq!(saved_states(), sliding_mixtral().config["num_hidden_layers"]);
    assert_eq!(engine.truncate(200), 196);
}

/// The tokens that are not run again for each prompt, where every reply is `reply` tokens long.
fn reused_by_each(prompts: &[Vec<u32>], reply: usize) -> Vec<u64> {
    let mut engine = load(&sliding_mixtral(), &windowed("cpu", false));
    let mut sampler = Sampler::new(Sampling::default(), 0);
    let reused_by = |prompt: &Vec<u32>| {
        engine.generate(prompt, &mut sampler).unwrap().nth(reply - 1).unwrap().unwrap();
        engine.take_stats().timings().cache_n
    };
    prompts.iter().map(reused_by).collect()
}

#[test]
fn a_system_prompt_is_reused_after_messages_of_a_few_tokens() {
    let prompts = [1, 2, 3].map(|text| [stretch(0, 0..150), stretch(text, 150..156)].concat());
    assert_eq!(reused_by_each(&prompts, 140), [0, 0, 150]);
}

#[test]
fn a_chat_of_short_turns_leaves_snapshots_for_an_edit() {
    let mut prompts: Vec<Vec<u32>> = (1..=20).map(|turn| stretch(0, 0..20 * turn)).collect();
    prompts.push([stretch(0, 0..250), stretch(1, 250..260)].concat());
    // The ring has 120 positions to spare, so the edit goes back by no more than that and a turn.
    assert!((110..=250).contains(&reused_by_each(&prompts, 1)[20]));
}
