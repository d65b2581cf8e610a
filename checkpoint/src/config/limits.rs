//! The sizes beyond which a model is refused. Each refusal names the model's figure and the limit.

use super::Parsed;

/// The most that a model may have of something.
pub(super) struct Limit {
    most: usize,
    /// What is counted, as it follows a number.
    what: &'static str,
}

pub(super) const LAYERS: Limit = Limit { most: 1024, what: "layers" };
pub(super) const EXPERTS: Limit = Limit { most: u16::MAX as usize, what: "experts a layer" };
pub(super) const HEAD: Limit = Limit { most: 4096, what: "dimensions in a head" };

impl Limit {
    /// Hands back a count that is within the limit.
    pub(super) fn check(&self, count: usize) -> Parsed<usize> {
        if count > self.most {
            return Err(format!("it has {count} {}, which is over the limit of {}", self.what, self.most));
        }
        Ok(count)
    }
}
