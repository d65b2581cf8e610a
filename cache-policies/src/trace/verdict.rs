//! Which tokens of a decode step were drafts, and what became of them.

/// What became of one token of a decode step.
///
/// A *draft* is a guess at a sequence's next tokens, and a *verifying step* decodes it to check it. For each of its
/// sequences such a step has the sampled token, then the accepted drafts, and then the rejected ones. So a draft always
/// continues the token just before it in the step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    /// It was no draft.
    Sampled,
    /// It was a draft, and the sampler chose the same token.
    Accepted,
    /// It was a draft, and was thrown away. It used experts, but is no part of the text.
    Rejected,
}

impl Verdict {
    const ALL: [Self; 3] = [Self::Sampled, Self::Accepted, Self::Rejected];

    /// Whether the token was a guess, right or wrong.
    pub fn is_draft(self) -> bool {
        self != Self::Sampled
    }

    /// Whether the token is part of the text.
    pub fn is_kept(self) -> bool {
        self != Self::Rejected
    }

    /// How a trace spells it.
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Sampled => "sampled",
            Self::Accepted => "accepted",
            Self::Rejected => "rejected",
        }
    }

    /// The verdict of this name, in any letter case.
    pub(super) fn named(name: &str) -> Result<Self, String> {
        let known = Self::ALL.into_iter().find(|verdict| verdict.name().eq_ignore_ascii_case(name));
        known.ok_or_else(|| format!("`verdicts` has {name:?}; a verdict is sampled, accepted or rejected"))
    }
}

/// Checks that a step could have had these verdicts. `requests` has the request of each of its tokens.
pub(super) fn check_verdicts(verdicts: &[Verdict], requests: &[u32]) -> Result<(), String> {
    if verdicts.len() != requests.len() {
        return Err(format!("{} entries in `verdicts`, but the step has {} tokens", verdicts.len(), requests.len()));
    }
    if verdicts.first().is_some_and(|first| first.is_draft()) {
        return Err("`verdicts` starts with a draft, but a draft continues the token before it in the step".into());
    }
    for token in 1..verdicts.len() {
        let before = token - 1;
        if verdicts[token] == Verdict::Accepted && verdicts[before] == Verdict::Rejected {
            return Err(format!("`verdicts` accepts token {token}, but rejects token {before}, which it continues"));
        }
        if verdicts[token].is_draft() && requests[token] != requests[before] {
            return Err(format!(
                "token {token} is a draft of request {}, but the token that it continues is of request {}",
                requests[token], requests[before]
            ));
        }
    }
    Ok(())
}
