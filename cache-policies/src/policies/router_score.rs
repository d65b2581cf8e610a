//! The rule of `decayed`, but a use adds its router weight where that adds 1. A score is then a moving average of the
//! weight that the router gives the expert, counting 0 when it is not chosen.

use super::decayed::Decayed;
use crate::{Input, PolicyKind};

pub(super) fn kind() -> PolicyKind {
    PolicyKind::new("router-score", "Keep the highest moving averages of the router's weight.", |setup| {
        Decayed::new(setup, |token, nth| token.weights.get(nth).copied().unwrap_or(0.0).into())
    })
    .parameter("half-life", 16.0, 0.01..=1e9, "tokens in which a score halves")
    .parameter("margin", 1.0, 0.0..=1e3, "how many times the victim's score a miss needs")
    .needing(Input::Weights)
}
