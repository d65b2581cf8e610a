//! The *marks* of a request: the lengths at which its sequence gets a snapshot.
//!
//! A recurrent model, or one with rings, can resume only from a snapshot. The next prompt of a conversation seldom
//! extends the last sequence as it is: a template drops earlier thoughts, a client edits a message or writes a call in
//! its own way. So marks lie where messages begin and end, and at intervals along a reply.

use std::time::{Duration, Instant};

use super::prompts::LEAST_PIECE;
use super::request::Active;
use crate::plan::FEWEST_SNAPSHOTS;
use crate::prompt::REWRITTEN_TOKENS;
use crate::sequence::Spread;
use crate::{Plan, Result, Runner};

/// A sequence keeps at most so many snapshots, whatever the RAM for conversations is.
const MOST_SNAPSHOTS: u64 = 32;
/// The least and the most tokens between a reply's marks, unless a twentieth of the sequence is more.
const SHORTEST_INTERVAL: usize = 16;
const LONGEST_INTERVAL: usize = 256;
/// The share of a reply's time that its snapshots may take.
const SNAPSHOTS_SHARE: f64 = 0.01;
/// A boundary before this, such as the start of the only message, saves less than its snapshot costs.
const EARLIEST_BOUNDARY: usize = 16;
/// A mark this close to a prompt's end makes one just before the end needless.
const NEAR_END: usize = 16;

/// The lengths, in tokens, at which later prompts may part from a prompt. They change no result, and matter only to a
/// model that needs [snapshots](crate::Runner::snapshot).
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Boundaries {
    /// A few where that is to be expected, the likeliest first. Each gets a snapshot.
    pub likely: Vec<usize>,
    /// Any others, in ascending order. Those get one that lie far enough apart.
    pub possible: Vec<usize>,
}

/// The lengths whose snapshots must outlast the others, the most important first.
fn pins(boundaries: &Boundaries, prompt_len: usize) -> Vec<usize> {
    let mut pins: Vec<usize> = Vec::new();
    for &boundary in boundaries.likely.iter().filter(|boundary| (EARLIEST_BOUNDARY..prompt_len).contains(boundary)) {
        // Of two that nearly coincide, the earlier serves for both.
        match pins.iter_mut().find(|pin| pin.abs_diff(boundary) <= REWRITTEN_TOKENS) {
            Some(pin) => *pin = boundary.min(*pin),
            None => pins.push(boundary),
        }
    }
    if !pins.iter().any(|pin| pin + NEAR_END >= prompt_len) {
        pins.push(prompt_len.saturating_sub(REWRITTEN_TOKENS));
    }
    pins.push(prompt_len);
    pins
}

/// Each mark cuts a step short, which is dear where experts are streamed. So these lie some micro-batches apart.
fn spaced(possible: &[usize], prompt_len: usize, micro_batch: usize) -> Vec<usize> {
    let mut spaced = Vec::new();
    for &boundary in possible.iter().filter(|&&boundary| boundary < prompt_len) {
        let last = spaced.last().copied().unwrap_or(0);
        if boundary >= last + (2 * micro_batch).max(last / 4) {
            spaced.push(boundary);
        }
    }
    spaced
}

/// A mark at or a little before `shared`, where the prompt parts from another conversation, since more may part there.
///
/// Unlike the other marks it depends on who else has been served. So it must leave whole pieces on both sides, with
/// which it changes no result.
fn fork(shared: usize, reused: usize, marks: &[usize], micro_batch: usize) -> Option<usize> {
    let before = marks.iter().copied().filter(|&mark| mark <= shared).fold(reused, usize::max);
    let after = marks.iter().copied().filter(|&mark| mark > shared).min()?;
    let pieces = shared.min(after.saturating_sub(LEAST_PIECE)).saturating_sub(before) / LEAST_PIECE;
    (pieces > 0 && micro_batch >= 2 * LEAST_PIECE).then_some(before + pieces * LEAST_PIECE)
}

fn most_snapshots(plan: &Plan) -> usize {
    // The sequences on the devices may take half of the RAM for conversations.
    let share = plan.cache_ram_bytes() / 2 / plan.parallel() as u64;
    (share / plan.snapshot_bytes().max(1)).clamp(FEWEST_SNAPSHOTS, MOST_SNAPSHOTS) as usize
}

/// The fewest tokens of a reply beside which a snapshot that takes so long is hardly felt.
fn affordable_interval(snapshot_time: Duration, runner: &Runner) -> usize {
    let tokens_a_second = runner.stats().timings().predicted_per_second;
    if tokens_a_second == 0.0 {
        return LONGEST_INTERVAL;
    }
    let tokens = snapshot_time.as_secs_f64() * tokens_a_second / SNAPSHOTS_SHARE;
    (tokens as usize).clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL)
}

impl Active {
    /// For a request that has just been seated, and whose text starts like another conversation's for `shared` tokens.
    pub(super) fn set_marks(&mut self, shared: usize, plan: &Plan) {
        let reused = self.computed();
        let sequence = self.home.sequence_mut();
        if !sequence.needs_snapshots() {
            return;
        }
        let mut pins = pins(&self.boundaries, self.prompt_len);
        let mut marks = spaced(&self.boundaries.possible, self.prompt_len, plan.micro_batch());
        marks.extend(&pins);
        // The windows' snapshots cut no step short, so theirs can be just where the conversations part.
        let fork =
            if sequence.is_recurrent() { fork(shared, reused, &marks, plan.micro_batch()) } else { Some(shared) };
        marks.extend(fork);
        pins.extend(fork);
        sequence.spread_snapshots(Spread { most: most_snapshots(plan), pins });

        marks.retain(|&mark| mark >= reused);
        marks.sort_unstable();
        marks.dedup();
        self.marks = marks.into();
    }

    /// Where its next step on a prompt must end at the latest: a recurrent state exists only at the end of a step.
    pub(super) fn stretch_end(&self) -> usize {
        let is_recurrent = self.sequence().is_some_and(|sequence| sequence.is_recurrent());
        let next_mark = self.marks.iter().find(|&&mark| is_recurrent && mark > self.computed());
        next_mark.map_or(self.text.len(), |&mark| mark.min(self.text.len()))
    }

    /// The same for many micro-batches in one go. Rings hold a mark's windows for only one micro-batch after it.
    pub(super) fn pipeline_end(&self, micro_batch: usize) -> usize {
        let end = self.stretch_end();
        let overwritten = self.marks.iter().find(|&&mark| mark > self.computed() && mark + micro_batch < end);
        overwritten.copied().unwrap_or(end)
    }

    /// Takes the snapshots of the marks that its sequence has reached.
    pub(super) fn pass_marks(&mut self, runner: &mut Runner) -> Result<()> {
        let len = self.computed();
        let sequence = self.home.sequence_mut();
        let start = Instant::now();
        while let Some(mark) = self.marks.pop_front_if(|mark| *mark <= len) {
            if sequence.is_recurrent() {
                runner.snapshot(sequence)?;
            } else {
                sequence.defer_another_snapshot(mark);
            }
        }
        if self.marks.is_empty() && sequence.needs_snapshots() {
            // A ring needs no snapshot until it has gone round, so there is no cost to measure, and no need of many.
            let interval =
                if sequence.is_recurrent() { affordable_interval(start.elapsed(), runner) } else { LONGEST_INTERVAL };
            self.marks.push_back(len + interval.max(len / 20));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prompt_is_pinned_at_its_likely_boundaries_and_near_and_at_its_end() {
        let pins_of = |likely: &[usize]| pins(&Boundaries { likely: likely.into(), possible: Vec::new() }, 100);
        assert_eq!(pins_of(&[]), [96, 100]);
        assert_eq!(pins_of(&[90, 40, 2, 88, 500]), [88, 40, 100]);
        assert_eq!(pins_of(&[70]), [70, 96, 100]);
    }

    #[test]
    fn other_boundaries_get_marks_ever_further_apart() {
        let possible: Vec<usize> = (1..30).map(|message| 100 * message).collect();
        assert_eq!(spaced(&possible, 2000, 100), [200, 400, 600, 800, 1000, 1300, 1700]);
    }

    #[test]
    fn a_fork_leaves_whole_pieces_on_both_sides() {
        let fork_at = |shared| fork(shared, 10, &[300, 500], 512);
        assert_eq!([50, 200, 290, 320, 400].map(fork_at), [None, Some(138), Some(202), None, Some(364)]);
    }
}
