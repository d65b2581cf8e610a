//! How often a source's guesses hold, learnt by their confidence.
//!
//! A guess is judged whenever the sampler reaches its position, in a draft or not. So a source that is never trusted
//! still has its record kept.

/// Where one band of confidence ends and the next begins. They narrow towards 1, where a long draft's worth is decided.
const BAND_EDGES: [f32; 8] = [0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.95, 0.98];
/// How many judged guesses a prior belief counts as.
const PRIOR_WEIGHT: f64 = 3.0;
/// The share of guesses that a source is believed to get right before it has made any.
const PRIOR_SHARE: f64 = 0.7;
/// What each step leaves of the evidence, which thus fades over about 200. Texts differ, and so do the parts of one.
const FADING: f64 = 0.995;

#[derive(Clone, Copy, Default)]
struct Tally {
    judged: f64,
    right: f64,
}

impl Tally {
    fn share(self, prior: f64) -> f64 {
        (self.right + PRIOR_WEIGHT * prior) / (self.judged + PRIOR_WEIGHT)
    }

    fn add(&mut self, was_right: bool) {
        self.judged += 1.0;
        self.right += f64::from(u8::from(was_right));
    }
}

#[derive(Default)]
pub(super) struct Acceptance {
    bands: [Tally; BAND_EDGES.len() + 1],
    /// Of a draft's first guesses, and of those after a right one.
    by_place: [Tally; 2],
}

fn band(confidence: f32) -> usize {
    BAND_EDGES.partition_point(|&edge| edge <= confidence)
}

impl Acceptance {
    /// The chance that a guess is right if those before it are.
    pub(super) fn of_guess(&self, confidence: f32) -> f64 {
        self.bands[band(confidence)].share(confidence.into())
    }

    /// The same for one that has not been made yet, after so many others.
    pub(super) fn of_next_guess(&self, guessed: usize) -> f64 {
        let of_first = self.by_place[0].share(PRIOR_SHARE);
        if guessed == 0 { of_first } else { self.by_place[1].share(of_first) }
    }

    /// Takes the answer that came after `guessed` right ones. If it was no usable guess it has no confidence, and counts
    /// only against asking.
    pub(super) fn learn(&mut self, guessed: usize, confidence: Option<f32>, was_right: bool) {
        if let Some(confidence) = confidence {
            self.bands[band(confidence)].add(was_right);
        }
        self.by_place[guessed.min(1)].add(was_right);
    }

    pub(super) fn end_step(&mut self) {
        for tally in self.bands.iter_mut().chain(&mut self.by_place) {
            tally.judged *= FADING;
            tally.right *= FADING;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_band_learns_by_itself_and_forgets_in_time() {
        let mut acceptance = Acceptance::default();
        for nth in 0..9 {
            acceptance.learn(0, Some(0.5), nth == 0);
        }
        // One of nine, and one and a half of the prior's three.
        assert_eq!(acceptance.of_guess(0.5), 2.5 / 12.0);
        assert_eq!(acceptance.of_guess(0.75), 0.75);
        for _ in 0..2000 {
            acceptance.end_step();
        }
        assert!((acceptance.of_guess(0.5) - 0.5).abs() < 1e-3);
    }
}
