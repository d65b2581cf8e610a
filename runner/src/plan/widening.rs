//! What a plan widens, in figures and in words.

use std::collections::BTreeSet;
use std::fmt;

use hotseat_cache_policies::MIB;
use serde::Serialize;

use super::holding::{Held, Holding, Obstacle, Offer};
use super::layout::Layout;
use super::{Plan, Planner, mib};
use crate::Widen;

/// The codebook weights that the CPU holds in their wide form, in MiB. It displays as a line for a user.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Widening {
    /// The types that are widened, anywhere in the model.
    pub types: Vec<String>,
    /// All the codebook weights that the CPU multiplies, as the file stores them.
    pub codebook_mib: f64,
    /// Those of them that are widened, as the file stores them.
    pub widened_mib: f64,
    /// Those of the widened ones that are held narrow as well, to be uploaded or looked up as embeddings.
    pub also_narrow_mib: f64,
    /// The RAM that widening takes beyond the narrow weights'. [`MemoryBudget`](super::MemoryBudget) includes it.
    pub extra_mib: f64,
    /// Why nothing is widened, or not everything.
    pub why_not: Option<String>,
}

impl fmt::Display for Widening {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let size = |figure: f64| mib((figure * MIB) as u64);
        let why_not = self.why_not.as_deref();
        if self.types.is_empty() {
            return write!(f, "nothing, since {}", why_not.unwrap_or_default());
        }
        write!(f, "{} of {}", size(self.widened_mib), self.types.join(", "))?;
        write!(f, ", which takes {} more of RAM", size(self.extra_mib))?;
        if self.also_narrow_mib > 0.0 {
            write!(f, "; {} is held narrow too, for uploads or embeddings", size(self.also_narrow_mib))?;
        }
        if let Some(reason) = why_not {
            write!(f, "; not the other {}, since {reason}", size(self.codebook_mib - self.widened_mib))?;
        }
        Ok(())
    }
}

impl Obstacle {
    fn explanation(self) -> &'static str {
        match self {
            Self::NoCodebookWeights => "the CPU multiplies no IQ1, IQ2 or IQ3 weights",
            Self::Off => "--widen is off",
            Self::Mapped => "--load-mode mmap leaves the weights in the file",
            Self::OnDisk => "experts that stay on disk are cached as the file stores them",
            Self::NoRoom => "RAM has no room to spare (free some, or lower -c)",
            Self::NoGain => "the wide form was measured to be no faster here",
            Self::Unmeasured => "no speeds are measured (--widen on needs none)",
        }
    }
}

impl Holding {
    fn why_not(&self) -> Option<String> {
        let reasons: Vec<_> = self.obstacles.iter().map(|obstacle| obstacle.explanation()).collect();
        (!reasons.is_empty()).then(|| reasons.join(", or "))
    }
}

impl Plan {
    /// What is held in the wide form, as [`Options::widen`](crate::Options::widen) allows.
    pub fn widening(&self) -> Widening {
        let holding = &self.layout.holding;
        let offers = || holding.widened.values();
        let narrow_mib = |offer: &Offer| offer.candidate.narrow_bytes as f64 / MIB;
        let matrices = holding.widened.keys().flat_map(|&part| self.outline.load(part).widenable());
        let types: BTreeSet<String> = matrices.map(|matrix| matrix.dtype.to_string()).collect();
        let held_twice = offers().filter(|offer| offer.held == Held::WideAndTiled);
        // An empty `sum` of floats would be printed as -0.
        let add = |sum: f64, more: f64| sum + more;
        Widening {
            types: types.into_iter().collect(),
            codebook_mib: holding.widenable_bytes as f64 / MIB,
            widened_mib: offers().map(narrow_mib).fold(0.0, add),
            also_narrow_mib: held_twice.map(narrow_mib).fold(0.0, add),
            extra_mib: holding.extra_bytes() as f64 / MIB,
            why_not: holding.why_not(),
        }
    }
}

impl Planner<'_> {
    /// A warning if everything was to be widened, and is not.
    pub(super) fn not_widened(&self, layout: &Layout) -> Option<String> {
        if self.options.widen != Widen::On {
            return None;
        }
        let reason = layout.holding.why_not()?;
        let effect = if layout.holding.widened.is_empty() { "has no effect" } else { "leaves some weights narrow" };
        Some(format!("--widen on {effect}, since {reason}"))
    }
}
