//! The operations of a model with several residual streams.

use anyhow::Result;
use hotseat_backend_api::Op;
use hotseat_backend_api::op::{GateByMatch, GateStreams, Sinkhorn, StreamLogits, WeighStreams, WriteStreams};

use super::{Case, EPSILON, HIDDEN};
use crate::Rig;

const STREAMS: usize = 4;
const ALL_COLUMNS: usize = STREAMS * HIDDEN;
const SINKHORN_ITERATIONS: usize = 20;

fn logits(rig: &mut Rig, tokens: usize, count: usize) -> Result<StreamLogits> {
    Ok(StreamLogits::new(rig.activations(tokens, count)?, rig.activations(1, 2 * count)?))
}

pub(crate) fn gate(rig: &mut Rig, tokens: usize) -> Result<Case> {
    let streams = rig.activations(tokens, ALL_COLUMNS)?;
    let gates = rig.activations(tokens, ALL_COLUMNS)?;
    let output = rig.zeros(tokens, HIDDEN)?;
    Ok(Case::light(Op::GateStreams(GateStreams::new(streams, gates, output))))
}

pub(crate) fn weigh(rig: &mut Rig, tokens: usize) -> Result<Case> {
    let streams = rig.activations(tokens, ALL_COLUMNS)?;
    let logits = logits(rig, tokens, STREAMS)?;
    let weight = rig.activations(1, HIDDEN)?;
    let output = rig.zeros(tokens, HIDDEN)?;
    Ok(Case::light(Op::WeighStreams(WeighStreams::new(streams, logits, EPSILON, weight, EPSILON, output))))
}

pub(crate) fn write(rig: &mut Rig, tokens: usize) -> Result<Case> {
    let addend = rig.activations(tokens, HIDDEN)?;
    let logits = logits(rig, tokens, STREAMS + STREAMS * STREAMS)?;
    let mixing = Sinkhorn::new(SINKHORN_ITERATIONS, EPSILON);
    let streams = rig.activations(tokens, ALL_COLUMNS)?;
    Ok(Case::light(Op::WriteStreams(WriteStreams::new(addend, logits, Some(mixing), streams))))
}

pub(crate) fn gate_by_match(rig: &mut Rig, tokens: usize) -> Result<Case> {
    let queries = rig.activations(tokens, ALL_COLUMNS)?;
    let keys = rig.activations(tokens, ALL_COLUMNS)?;
    let value = rig.activations(tokens, HIDDEN)?;
    let output = rig.zeros(tokens, ALL_COLUMNS)?;
    Ok(Case::light(Op::GateByMatch(GateByMatch::new(queries, keys, value, output))))
}
