//! The norms and gates, which can round their result for a product as they write it, and how each is assembled.

use super::sums;
use crate::features::Features;

/// `VALUES_PER_THREAD` of stretch.wgsl.
const VALUES_PER_THREAD: usize = 8;
/// The threads of a workgroup that needs no more: a whole subgroup on most GPUs.
const FEW_THREADS: usize = 64;
/// The most threads that every adapter allows in a workgroup.
const MANY_THREADS: usize = 256;
/// The columns that one workgroup takes, in a kernel that is not a norm.
pub(crate) const STRETCH: usize = VALUES_PER_THREAD * FEW_THREADS;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum LightOp {
    /// Writes nothing but the rounded copy.
    Quantise,
    Gate,
    RmsNorm,
    RmsNormInPlace,
    AddNorm,
    GatedNorm,
    SoftCap,
    NormAdd,
    GateStreams {
        streams: usize,
    },
    WeighStreams {
        streams: usize,
    },
    WriteStreams {
        streams: usize,
    },
    GateByMatch,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct LightKernel {
    op: LightOp,
    threads: usize,
    /// Whether it takes one more buffer, and writes its result there too, rounded to 8 bits.
    rounds: bool,
}

impl LightKernel {
    /// A kernel whose workgroups each take a [`STRETCH`].
    pub(crate) fn new(op: LightOp) -> Self {
        Self { op, threads: FEW_THREADS, rounds: false }
    }

    /// A kernel that sums across its workgroup, whose threads share out `span` columns.
    pub(crate) fn of_span(op: LightOp, span: usize) -> Self {
        Self { op, threads: if span <= STRETCH { FEW_THREADS } else { MANY_THREADS }, rounds: false }
    }

    pub(crate) fn rounding(self) -> Self {
        Self { rounds: true, ..self }
    }

    pub(super) fn source(self, features: Features) -> String {
        let Self { op, threads, rounds } = self;
        let with_norm = |own: &str| [own, shaders!("norm"), sums(features)].concat();
        let norm = |own: &str| with_norm(own) + shaders!("norm_alone");
        let of_streams =
            |streams: usize, own: &str| format!("const STREAMS = {streams}u;\n{}{own}", shaders!("sigmoid"));
        let body = match op {
            LightOp::Quantise => shaders!("quantise", "main_stretch").into(),
            LightOp::Gate => shaders!("sigmoid", "gating", "gate", "main_stretch").into(),
            LightOp::RmsNorm => norm(concat!("const IN_PLACE = false;\n", shaders!("rms_norm"))),
            LightOp::RmsNormInPlace => norm(concat!("const IN_PLACE = true;\n", shaders!("rms_norm"))),
            LightOp::AddNorm => norm(shaders!("add_norm")),
            LightOp::GatedNorm => norm(shaders!("sigmoid", "gating", "gated_norm")),
            LightOp::SoftCap => shaders!("soft_cap", "main_stretch").into(),
            LightOp::NormAdd => with_norm(shaders!("handover", "norm_add")),
            LightOp::GateStreams { streams } => of_streams(streams, shaders!("streams/gate", "main_stretch")),
            LightOp::WeighStreams { streams } => {
                with_norm(&of_streams(streams, shaders!("streams/logits", "streams/weigh")))
            }
            LightOp::WriteStreams { streams } => {
                with_norm(&of_streams(streams, shaders!("handover", "streams/logits", "streams/write")))
            }
            LightOp::GateByMatch => [shaders!("sigmoid", "streams/gate_by_match"), sums(features)].concat(),
        };
        let rounding = if rounds { shaders!("rounding") } else { shaders!("no_rounding") };
        format!("const THREADS = {threads}u;\n{}{rounding}{body}", shaders!("rows", "stretch"))
    }
}
