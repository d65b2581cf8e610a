//! The limit on background uploads.

/// Background uploads allowed per decoded token.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Allowance {
    /// Every admission is uploaded.
    #[default]
    Unlimited,
    /// This many bytes. What is unused carries over, up to four tokens' worth or one expert, whichever is more.
    BytesPerToken(u64),
}

const CARRIED_TOKENS: u64 = 4;

impl Allowance {
    /// The limit, if there is one.
    pub fn bytes_per_token(self) -> Option<u64> {
        if let Self::BytesPerToken(bytes) = self { Some(bytes) } else { None }
    }

    /// The bytes that may be uploaded at the start of a step of so many tokens, given what the last step left.
    pub(crate) fn refill(self, allowance_left: u64, tokens: u64, largest_expert: u64) -> u64 {
        match self {
            Self::Unlimited => u64::MAX,
            Self::BytesPerToken(0) => 0,
            Self::BytesPerToken(_) if tokens == 0 => allowance_left,
            Self::BytesPerToken(bytes) => {
                let limit = bytes.saturating_mul(CARRIED_TOKENS).max(largest_expert);
                let with_first_token = allowance_left.saturating_add(bytes).min(limit);
                // The limit is on saving up. A step may spend what all of its own tokens bring.
                with_first_token.saturating_add(bytes.saturating_mul(tokens - 1))
            }
        }
    }
}
