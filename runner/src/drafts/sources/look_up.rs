//! Guesses from the text itself: what followed the longest earlier occurrences of its end.
//!
//! It keeps no index. Scanning the text once for each draft is far less work than attending to it.

use crate::{DraftRequest, DraftSource, Guess, Result};

/// Matches are compared up to this many tokens, and only the latest so many vote. That bounds the work on a text that
/// keeps repeating itself.
const LONGEST_MATCH: usize = 32;
const MOST_VOTERS: usize = 32;
/// The votes for a token that has followed no match, if the matches have one token. Longer ones leave less doubt, in
/// proportion. This is fitted to the replies of Granite 3.1 and gpt-oss-20b, and the engine corrects it as it goes.
const DOUBT: f32 = 2.4;

/// Equally long occurrences of the text's end.
#[derive(Debug, Default, PartialEq, Eq)]
struct Matches {
    len: usize,
    /// For each, where the token that followed it is. The latest comes first.
    followers: Vec<usize>,
}

impl Matches {
    fn longest_in(text: &[u32]) -> Self {
        let mut longest = Self::default();
        for follower in (1..text.len()).rev().filter(|&follower| text.last() == Some(&text[follower - 1])) {
            let backwards = text[..follower].iter().rev().zip(text.iter().rev());
            let len = backwards.take(LONGEST_MATCH).take_while(|(earlier, own)| earlier == own).count();
            if len > longest.len {
                longest = Self { len, followers: Vec::new() };
            }
            if len == longest.len && longest.followers.len() < MOST_VOTERS {
                longest.followers.push(follower);
            } else if len == LONGEST_MATCH {
                break;
            }
        }
        longest
    }

    /// Keeps those that go on as the text has, by one token.
    fn extend(&mut self, text: &[u32]) {
        self.followers.retain(|&follower| text.last() == Some(&text[follower]));
        for follower in &mut self.followers {
            *follower += 1;
        }
        self.len += 1;
    }

    /// The token that followed the most of them, or of equals the one that did so last.
    fn vote(&self, text: &[u32]) -> Option<Guess> {
        let tokens = || self.followers.iter().map(|&follower| text[follower]);
        let votes = |token: u32| tokens().filter(|&other| other == token).count();
        let winner = tokens().rev().max_by_key(|&token| votes(token))?;
        let all_votes = self.followers.len() as f32 + DOUBT / self.len as f32;
        Some(Guess::new(winner, votes(winner) as f32 / all_votes))
    }
}

#[derive(Default)]
pub(in crate::drafts) struct LookUp {
    /// Those that the last guess came from.
    matches: Matches,
}

impl DraftSource for LookUp {
    fn guess(&mut self, request: &mut DraftRequest) -> Result<Option<Guess>> {
        if request.guessed() == 0 {
            self.matches = Matches::longest_in(request.text());
        } else {
            self.matches.extend(request.text());
        }
        Ok(self.matches.vote(request.text()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn guess(text: &[u32]) -> Option<Guess> {
        Matches::longest_in(text).vote(text)
    }

    #[test]
    fn the_longest_matches_vote_and_the_latest_breaks_a_tie() {
        assert_eq!(guess(&[1, 2, 7, 9, 2, 8, 2, 8, 1, 2]), Some(Guess::new(7, 1.0 / 2.2)));
        assert_eq!(guess(&[3, 7, 3, 8, 3]), Some(Guess::new(8, 1.0 / 4.4)));
        assert_eq!(guess(&[3, 7, 3, 7, 4, 3, 8, 3]), Some(Guess::new(7, 2.0 / 5.4)));
        assert_eq!(guess(&[1, 2, 3]), None);
        assert_eq!(guess(&[]), None);
    }

    #[test]
    fn a_draft_follows_the_matches_that_it_agrees_with_even_into_itself() {
        let mut text = vec![3, 7, 3, 8, 3];
        let mut matches = Matches::longest_in(&text);
        for _ in 0..4 {
            text.push(matches.vote(&text).unwrap().token);
            matches.extend(&text);
        }
        assert_eq!(text[5..], [8, 3, 8, 3]);
        assert_eq!(matches, Matches { len: 5, followers: vec![7] });
    }

    #[test]
    fn a_text_of_one_token_has_a_bounded_number_of_matches() {
        let matches = Matches::longest_in(&[5; 1000]);
        assert_eq!(matches, Matches { len: LONGEST_MATCH, followers: (1000 - MOST_VOTERS..1000).rev().collect() });
    }
}
