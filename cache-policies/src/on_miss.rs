//! What a token does about an expert that is not resident.

use std::fmt;

/// Who computes a miss.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum OnMiss {
    /// The CPU, while the GPU computes the hits. Admitted experts upload in the background.
    #[default]
    Cpu,
    /// The GPU, after waiting for the upload.
    Upload,
    /// The GPU for this share of an event's misses, rounded to the nearest, and the CPU for the rest.
    Split(f64),
}

impl OnMiss {
    /// How many of an event's misses, the lowest experts first, the token waits to have uploaded. Admitting one of
    /// them is not charged to the allowance.
    pub fn awaited(self, misses: usize) -> usize {
        if self == Self::Cpu { 0 } else { ((self.share() * misses as f64).round() as usize).min(misses) }
    }

    pub(crate) fn share(self) -> f64 {
        match self {
            Self::Cpu => 0.0,
            Self::Upload => 1.0,
            Self::Split(share) => share,
        }
    }

    /// Reads `cpu`, `upload` or `split[:SHARE]`.
    pub fn parse(text: &str) -> Option<Self> {
        match text.trim().to_ascii_lowercase().as_str() {
            "cpu" => Some(Self::Cpu),
            "upload" => Some(Self::Upload),
            "split" => Some(Self::Split(0.5)),
            other => {
                other.strip_prefix("split:")?.parse().ok().filter(|share| (0.0..=1.0).contains(share)).map(Self::Split)
            }
        }
    }
}

impl fmt::Display for OnMiss {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::Upload => f.write_str("upload"),
            Self::Split(share) => write!(f, "split:{share}"),
        }
    }
}
