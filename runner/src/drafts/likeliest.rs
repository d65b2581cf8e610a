//! From logits to a guess. The GPU idles meanwhile, and a vocabulary may have a quarter of a million tokens, so both
//! passes are written to be vectorised.

use super::Guess;

/// The logits that are taken side by side.
const LANES: usize = 16;
/// The logits that are passed over together if even the best of them is this far below the best of all, as most are.
const BLOCK: usize = 512;
const NEGLIGIBLE: f32 = 12.0;

/// The first of the likeliest tokens, with its probability to within a few percent.
pub(super) fn likeliest(logits: &[f32]) -> Option<Guess> {
    let larger = |best: f32, logit: f32| if logit > best { logit } else { best };
    let best_of =
        |logits: &[f32]| fold_in_lanes(logits, f32::NEG_INFINITY, larger).into_iter().fold(f32::NEG_INFINITY, larger);
    let best_by_block: Vec<f32> = logits.chunks(BLOCK).map(best_of).collect();
    let best = best_of(&best_by_block);
    let first = BLOCK * best_by_block.iter().position(|&logit| logit == best)?;
    let token = first + logits[first..].iter().position(|&logit| logit == best)?;

    let mut total = 0.0;
    for (block, &best_of_block) in logits.chunks(BLOCK).zip(&best_by_block) {
        if best_of_block > best - NEGLIGIBLE {
            total += fold_in_lanes(block, 0.0, |sum, logit| sum + rough_exp(logit - best)).iter().sum::<f32>();
        }
    }
    Some(Guess::new(token as u32, total.max(1.0).recip()))
}

fn fold_in_lanes(logits: &[f32], start: f32, combine: impl Fn(f32, f32) -> f32) -> [f32; LANES] {
    let (chunks, rest) = logits.as_chunks::<LANES>();
    let mut lanes = [start; LANES];
    for chunk in chunks {
        for lane in 0..LANES {
            lanes[lane] = combine(lanes[lane], chunk[lane]);
        }
    }
    for (lane, &logit) in lanes.iter_mut().zip(rest) {
        *lane = combine(*lane, logit);
    }
    lanes
}

/// `eˣ` for x up to 0, as `(1 + x/64)⁶⁴`. That is within 3% down to −2, and too low beyond, where it counts for little.
fn rough_exp(x: f32) -> f32 {
    /// Its 64th power is negligible, and no subnormal, which would be slow.
    const LEAST_BASE: f32 = 0.5;
    let base = 1.0 + x / 64.0;
    let mut power = if base > LEAST_BASE { base } else { LEAST_BASE };
    for _ in 0..6 {
        power *= power;
    }
    power
}

#[test]
fn the_confidence_is_near_the_probability() {
    let mut logits = vec![f32::NEG_INFINITY; 2003];
    for (token, probability) in [(3, 0.3), (1017, 0.1), (2002, 0.6_f32)] {
        logits[token] = 7.0 + probability.ln();
    }
    let guess = likeliest(&logits).unwrap();
    assert!(guess.token == 2002 && (guess.confidence - 0.6).abs() < 0.01, "{guess:?}");
    assert_eq!(likeliest(&[]), None);
}
