//! Guesses from the text itself: what followed the longest earlier occurrence of its end.
//!
//! It keeps no index. Scanning the text once for each draft is far less work than attending to it.

use crate::{DraftRequest, DraftSource, Guess, Result};

/// A match of this many tokens is taken at once, which also bounds the work on a text that repeats one token.
const LONG_ENOUGH: usize = 32;
/// The square of the length at which a match is taken to hold half of the time, until the engine has learnt better.
const EVEN_ODDS: f32 = 6.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Match {
    /// Where the token that followed it is.
    next: usize,
    len: usize,
}

#[derive(Default)]
pub(in crate::drafts) struct LookUp {
    /// The match that the last guess came from.
    followed: Option<Match>,
}

impl DraftSource for LookUp {
    fn guess(&mut self, request: &mut DraftRequest) -> Result<Option<Guess>> {
        let text = request.text();
        self.followed = match self.followed {
            Some(Match { next, len }) if request.guessed() > 0 => Some(Match { next: next + 1, len: len + 1 }),
            _ => longest_match(text),
        };
        Ok(self.followed.map(|Match { next, len }| {
            let squared = (len * len) as f32;
            Guess::new(text[next], squared / (squared + EVEN_ODDS))
        }))
    }
}

/// Of equally long ones it is the latest.
fn longest_match(text: &[u32]) -> Option<Match> {
    let last = text.last()?;
    let mut longest: Option<Match> = None;
    for next in (1..text.len()).rev().filter(|&next| text[next - 1] == *last) {
        let backwards = text[..next].iter().rev().zip(text.iter().rev());
        let len = backwards.take(LONG_ENOUGH).take_while(|(earlier, own)| earlier == own).count();
        if longest.is_none_or(|longest| len > longest.len) {
            longest = Some(Match { next, len });
        }
        if len == LONG_ENOUGH {
            break;
        }
    }
    longest
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_match_wins_and_then_the_latest() {
        assert_eq!(longest_match(&[1, 2, 3, 7, 9, 3, 8, 1, 2, 3]), Some(Match { next: 3, len: 3 }));
        assert_eq!(longest_match(&[3, 7, 3, 8, 3]), Some(Match { next: 3, len: 1 }));
        assert_eq!(longest_match(&[5; 100]), Some(Match { next: 99, len: LONG_ENOUGH }));
        assert_eq!(longest_match(&[1, 2, 3]), None);
        assert_eq!(longest_match(&[]), None);
    }
}
