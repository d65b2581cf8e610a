//! What a prediction head's drafts gain on the paced device, with their length chosen and with each fixed length.
//!
//! The paced device computes nothing, so the head always guesses the same token. The text then sets the acceptance, by having that
//! token at just so many of its positions. Every contender decodes the same text, and so has the same luck.

use std::time::Instant;

use anyhow::{Result, ensure};
use hotseat_backend_paced::{Card, PacedPlugin};
use hotseat_cache_policies::OnMiss;
use hotseat_runner::{Calibration, DraftKind, DraftSources, Engine};
use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;

use super::Row;
use super::model::{Caching, Model, describe_cache};

const LONGEST: usize = 7;
/// The contenders take turns after so many tokens, since a machine's memory bandwidth can drift within seconds.
const STRETCH: usize = 32;
const ROUNDS: usize = 20;
/// Before the timed rounds: for the caches to settle, and for the prices to be learnt.
const SETTLING_ROUNDS: usize = 16;

#[derive(Clone, Copy, PartialEq)]
enum Length {
    /// Without the head, whose memory is then cache.
    NoDrafts,
    Fixed(usize),
    Chosen,
}

struct Engines {
    plain: Engine,
    fixed: Engine,
    choosing: Engine,
}

impl Engines {
    fn load(model: &Model, card: &Card) -> Result<Self> {
        let load = |length: Length, on_miss: Option<OnMiss>| {
            let mut options = model.decode_options(Caching::Cache);
            // A kept calibration may be from a time when the machine was busy.
            options.calibration = Calibration::Fresh;
            options.on_miss = on_miss;
            if length != Length::NoDrafts {
                options.drafts.sources = DraftSources::Named(vec![DraftKind::PredictionHead]);
                options.drafts.longest = Some(LONGEST);
                options.drafts.fixed_length = length != Length::Chosen;
            }
            model.load(PacedPlugin::new([card.clone()]), options)
        };
        let plain = load(Length::NoDrafts, None)?;
        // The same for all, and not by each one's own calibration.
        let on_miss = Some(plain.plan().on_miss());
        Ok(Self { plain, fixed: load(Length::Fixed(LONGEST), on_miss)?, choosing: load(Length::Chosen, on_miss)? })
    }

    fn with(&mut self, length: Length) -> &mut Engine {
        match length {
            Length::NoDrafts => &mut self.plain,
            Length::Fixed(_) => &mut self.fixed,
            Length::Chosen => &mut self.choosing,
        }
    }
}

struct Contender {
    length: Length,
    /// How far it has come in the text.
    tokens: usize,
    seconds: f64,
}

impl Contender {
    fn new(length: Length) -> Self {
        Self { length, tokens: 0, seconds: 0.0 }
    }

    /// Decodes until it has at least `end` tokens of the text.
    fn take_turn(&mut self, engines: &mut Engines, text: &[u32], end: usize) -> Result<()> {
        let engine = engines.with(self.length);
        // All turns start from one token, so that an engine with more of them has no longer a context.
        engine.truncate(0);
        engine.decode(0)?;
        // A draft leaves out the first token and the last.
        let in_view = 2 + if let Length::Fixed(length) = self.length { length } else { LONGEST };
        let start = Instant::now();
        while self.tokens < end {
            self.tokens += engine.decode_along(&text[self.tokens..][..in_view])?;
        }
        self.seconds += start.elapsed().as_secs_f64();
        Ok(())
    }

    fn speed(&self) -> f64 {
        self.tokens as f64 / self.seconds
    }
}

/// The one token that the head guesses: the first of its largest logits.
fn constant_guess(engine: &mut Engine) -> Result<u32> {
    let mut guess = 0;
    engine.score_drafts(&[0, 0], |logits| {
        guess = logits.get(0)?.argmax(0)?.to_scalar()?;
        anyhow::Ok(())
    })?;
    Ok(guess)
}

/// A text that has the guess at so many percent of its positions.
fn text(guess: u32, acceptance: u32) -> Vec<u32> {
    let mut rng = ChaCha8Rng::seed_from_u64(acceptance.into());
    let len = STRETCH * ROUNDS.max(SETTLING_ROUNDS) + 2 * (LONGEST + 1);
    let mut text = vec![guess + 1; len];
    text[..len * acceptance as usize / 100].fill(guess);
    text.shuffle(&mut rng);
    text
}

pub(super) fn against_fixed_lengths(model: &Model, card: Card, acceptance: u32) -> Result<Vec<Row>> {
    let engines = &mut Engines::load(model, &card)?;
    let text = text(constant_guess(&mut engines.fixed)?, acceptance);
    for length in [Length::NoDrafts, Length::Fixed(1), Length::Chosen] {
        Contender::new(length).take_turn(engines, &text, STRETCH * SETTLING_ROUNDS)?;
    }
    engines.choosing.take_stats();

    let mut plain = Contender::new(Length::NoDrafts);
    let mut chosen = Contender::new(Length::Chosen);
    // Drafts that are far too long for an acceptance take most of the time, and cannot be the best.
    let longest_fixed = (2 + acceptance as usize / 15).min(LONGEST);
    let mut fixed: Vec<Contender> = (0..=longest_fixed).map(Length::Fixed).map(Contender::new).collect();
    for round in 1..=ROUNDS {
        for contender in [&mut plain, &mut chosen].into_iter().chain(&mut fixed) {
            contender.take_turn(engines, &text, STRETCH * round)?;
        }
    }

    let stats = engines.choosing.stats();
    ensure!(acceptance == 0 || engines.fixed.stats().accepted > 0, "the head's guess is not the same each time");
    let gain = |contender: &Contender| contender.speed() / plain.speed();
    let best_fixed = fixed.iter().map(gain).fold(0.0, f64::max);
    let fixed_gains: Vec<String> = fixed.iter().map(|contender| format!("{:.2}", gain(contender))).collect();
    let steps = stats.decode.tokens - stats.accepted - ROUNDS as u64;
    Ok(vec![Row {
        what: format!("Drafts' speed over that of none, at {acceptance}% acceptance"),
        measured: format!("{:.2}", gain(&chosen)),
        target: if acceptance == 80 { "≥ 1.4, and the best fixed" } else { "≥ the best fixed" },
        label: engines.choosing.plan().devices()[0].name.clone(),
        parts: format!(
            "{:.2} of the best fixed length; lengths from 0 gain {}; {:.1} tok/s without; {:.2} drafts a step; {}",
            gain(&chosen) / best_fixed,
            fixed_gains.join(", "),
            plain.speed(),
            stats.drafted as f64 / steps as f64,
            describe_cache(&engines.choosing, &stats.decode),
        ),
    }])
}
