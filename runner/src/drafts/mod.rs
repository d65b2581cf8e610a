//! Speculative decoding: guessing the next few tokens, and verifying them all in one step.
//!
//! 1. `sources/` guess, a token at a time.
//! 2. `choice.rs` asks them, and `length.rs` says when to stop asking, and how many of the guesses make the *draft*: as many as give the most
//!    tokens a second. It is told their chances by `acceptance.rs`, their uncached experts by `experts.rs`, and what
//!    those cost by `clock.rs`.
//! 3. `step.rs` has the model decode the draft, and the ordinary sampler choose a token after each position until one
//!    differs from the draft's. All three then learn from what happened.
//!
//! Several sequences may each have a draft in one step, as `lane.rs` describes them.
//!
//! A draft thus decides only which logits are at hand. Every token is the sampler's own choice.

mod acceptance;
mod choice;
mod clock;
mod engine;
mod experts;
mod find;
mod forced;
mod lane;
mod length;
mod likeliest;
mod options;
mod record;
mod sampling;
mod source;
mod sources;
mod step;

pub(crate) use experts::RoutingMemo;
pub(crate) use find::{FoundSources, find_sources};
pub(crate) use lane::{Chooser, DraftLimits, Lane};
pub use options::{DraftKind, DraftSources, Drafts};
pub(crate) use sampling::{Sampled, StepSampler};
pub use source::{DraftRequest, DraftSource, Guess};
pub(crate) use step::Drafter;
