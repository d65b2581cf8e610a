//! The operations on residual streams. Each takes one launch.

use candle_core::Result;
use hotseat_backend_api::View;
use hotseat_backend_api::op::{GateByMatch, GateStreams, NextNorm, NormAdd, StreamLogits, WeighStreams, WriteStreams};

use super::Argument::{self, Float, Null, Size};
use super::{Kernel, Launcher, each_element, first, rows, rows_or_null};
use crate::driver::Driver;
use crate::strict::Bind;

/// `HANDOVER_PARAMETERS` of `handover.cuh`.
fn handover(addend: View, extra: Option<View>, next: Option<NextNorm>, bind: Bind) -> [Argument; 9] {
    let [addend, addend_stride] = rows(bind(addend));
    let [extra, extra_stride] = rows_or_null(extra.map(bind));
    let [output, output_stride] = rows_or_null(next.map(|next| bind(next.output)));
    let [weight, span, epsilon] = match next {
        Some(next) => [first(bind(next.weight)), Size(next.span), Float(next.epsilon)],
        None => [Null, Size(0), Float(0.0)],
    };
    [addend, addend_stride, extra, extra_stride, weight, span, epsilon, output, output_stride]
}

/// `LOGIT_PARAMETERS` of `streams.cuh`.
fn logits(logits: StreamLogits, bind: Bind) -> [Argument; 4] {
    let [raw, stride] = rows(bind(logits.raw));
    [raw, stride, first(bind(logits.affine)), Size(logits.raw.width)]
}

impl<D: Driver> Launcher<D> {
    pub(crate) fn norm_add(&self, op: &NormAdd, bind: Bind) -> Result<()> {
        let handover = handover(op.addend, op.extra, op.next, bind);
        let norm = [first(bind(op.weight)), Float(op.epsilon)];
        let own = [Size(op.sum.width), Float(op.scale)];
        self.launch(Kernel::NormAdd, [op.sum.rows, 1, 1], &[&handover, &norm, &rows(bind(op.sum)), &own])
    }

    pub(crate) fn gate_streams(&self, op: &GateStreams, bind: Bind) -> Result<()> {
        let views = [op.streams, op.gates, op.output].map(bind).map(rows);
        let arguments = [views.as_flattened(), &[Size(op.output.width)]];
        self.launch(Kernel::GateStreams(op.count()), each_element(bind(op.output)), &arguments)
    }

    pub(crate) fn weigh_streams(&self, op: &WeighStreams, bind: Bind) -> Result<()> {
        let own = [Float(op.floor), first(bind(op.weight)), Float(op.epsilon)];
        self.launch(
            Kernel::WeighStreams(op.count()),
            [op.output.rows, 1, 1],
            &[
                &logits(op.logits, bind),
                &rows(bind(op.streams)),
                &own,
                &rows(bind(op.output)),
                &[Size(op.output.width)],
            ],
        )
    }

    pub(crate) fn write_streams(&self, op: &WriteStreams, bind: Bind) -> Result<()> {
        let handover = handover(op.addend, op.extra, op.next, bind);
        let mixing = op.mixing.map_or([Size(0), Float(0.0)], |how| [Size(how.iterations), Float(how.epsilon)]);
        self.launch(
            Kernel::WriteStreams(op.count()),
            [op.streams.rows, 1, 1],
            &[&handover, &logits(op.logits, bind), &mixing, &rows(bind(op.streams)), &[Size(op.addend.width)]],
        )
    }

    pub(crate) fn gate_by_match(&self, op: &GateByMatch, bind: Bind) -> Result<()> {
        let views = [op.queries, op.keys, op.value, op.output].map(bind).map(rows);
        let own = [Size(op.value.width), Float(GateByMatch::LEAST_MATCH)];
        self.launch(Kernel::GateByMatch, [op.count(), op.output.rows, 1], &[views.as_flattened(), &own])
    }
}
