//! The operations that do two in one.

use anyhow::Result;
use hotseat_backend_api::Op;
use hotseat_backend_api::op::{Activation, Add, AddNorm, Gate, GatedNorm, RmsNorm, ScaledGate};

use super::mixers::delta_heads;
use super::{Case, EPSILON, HIDDEN};
use crate::Rig;

/// A fused operation, and the two that it stands for.
pub struct Fusion {
    /// The one.
    pub fused: Op<'static>,
    /// The two, in their order.
    pub apart: [Op<'static>; 2],
}

impl From<Fusion> for Case {
    fn from(fusion: Fusion) -> Self {
        Self::light(fusion.fused)
    }
}

/// A sum, and its norm.
pub fn add_norm(rig: &mut Rig, tokens: usize) -> Result<Fusion> {
    let addend = rig.activations(tokens, HIDDEN)?;
    let sum = rig.zeros(tokens, HIDDEN)?;
    let weight = rig.activations(1, HIDDEN)?;
    let output = rig.zeros(tokens, HIDDEN)?;
    Ok(Fusion {
        fused: Op::AddNorm(AddNorm::new(addend, sum, weight, EPSILON, output)),
        apart: [Op::Add(Add::new(addend, sum)), Op::RmsNorm(RmsNorm::new(sum, weight, output, HIDDEN, EPSILON))],
    })
}

/// A norm of each head, and a gate on the result.
pub fn gated_norm(rig: &mut Rig, tokens: usize) -> Result<Fusion> {
    let input = rig.activations(tokens, HIDDEN)?;
    let weight = rig.activations(1, HIDDEN)?;
    let gate = rig.activations(tokens, HIDDEN)?;
    let output = rig.zeros(tokens, HIDDEN)?;
    let norm = RmsNorm::new(input, weight, input, delta_heads().value_dim, EPSILON);
    Ok(Fusion {
        fused: Op::GatedNorm(GatedNorm::new(norm, gate, Activation::Silu, output)),
        apart: [Op::RmsNorm(norm), Op::Gate(Gate::new(gate, input, Activation::Silu, output))],
    })
}

/// A gate on each element, and another on each token.
pub fn scaled_gate(rig: &mut Rig, tokens: usize) -> Result<Fusion> {
    let gate = rig.activations(tokens, HIDDEN)?;
    let up = rig.activations(tokens, HIDDEN)?;
    let overall = rig.activations(tokens, 1)?;
    let output = rig.zeros(tokens, HIDDEN)?;
    // Apart, the second gate needs another buffer to write to. The first gate's has been read by then.
    let second = Gate::new(overall, output, Activation::Sigmoid, gate);
    Ok(Fusion {
        fused: Op::ScaledGate(ScaledGate::new(gate, up, Activation::Silu, overall, output)),
        apart: [Op::Gate(Gate::new(gate, up, Activation::Silu, output)), Op::Gate(second)],
    })
}
