//! The settings of models with several residual streams.

use hotseat_backend_api::op::{MOST_STREAMS, Sinkhorn};

use super::Parsed;
use super::settings::Settings;

/// Several residual streams (hyper-connections).
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Streams {
    /// How many there are.
    pub count: usize,
    /// How they are mixed with one another after each block, if they are.
    pub mixing: Option<Sinkhorn>,
}

impl Streams {
    /// Streams that are not mixed.
    pub(super) fn read(settings: &Settings) -> Parsed<Self> {
        let count = settings.size_within(("hyper_connection.count", &["hc_count", "hc_mult"]), 2..=MOST_STREAMS)?;
        Ok(Self { count, mixing: None })
    }

    pub(super) fn read_mixed(settings: &Settings) -> Parsed<Self> {
        let iterations = ("hyper_connection.sinkhorn_iterations", &["hc_sinkhorn_iters"][..]);
        let iterations = settings.size_within(iterations, 1..=Sinkhorn::MOST_ITERATIONS)?;
        let epsilon = settings.factor(("hyper_connection.epsilon", &["hc_eps"]), None)?;
        Ok(Self { mixing: Some(Sinkhorn::new(iterations, epsilon as f32)), ..Self::read(settings)? })
    }
}
