//! Operations that treat each token by itself.

use hotseat_backend_api::Result;
use hotseat_backend_api::op::{Activation, Add, Gating, RmsNorm, Route, SigmoidRouting};

use super::{Bound, Executor};
use crate::dispatch::{Dispatch, float};
use crate::kernels::Kernel;

/// A router's scores and choices must fit in workgroup memory.
pub(crate) const MOST_EXPERTS: usize = 2048;
pub(crate) const MOST_CHOSEN: usize = 256;

impl Executor {
    pub(crate) fn add(&mut self, op: &Add, [input, output]: [Bound; 2]) -> Result<()> {
        let to = op.output;
        self.dispatch(&Dispatch {
            kernel: Kernel::Add,
            reads: &[input.buffer],
            writes: &[output.buffer],
            params: &[op.input.offset, op.input_stride(), to.offset, to.stride, to.width],
            groups: [to.width.div_ceil(128), to.rows, 1],
        })
    }

    pub(crate) fn gate(&mut self, activation: Activation, [gate, up, output]: [Bound; 3]) -> Result<()> {
        let (gating, to) = (Gating::from(activation), output.view);
        self.dispatch(&Dispatch {
            kernel: Kernel::Gate,
            reads: &[gate.buffer, up.buffer],
            writes: &[output.buffer],
            params: &[
                gate.view.offset,
                gate.view.stride,
                (gate.view.width > 1).into(),
                up.view.offset,
                up.view.stride,
                to.offset,
                to.stride,
                to.width,
                float(gating.slope),
                float(gating.limit),
                float(gating.shift),
                gating.times_gate.into(),
            ],
            groups: [to.width.div_ceil(128), to.rows, 1],
        })
    }

    pub(crate) fn rms_norm(&mut self, op: &RmsNorm, [input, weight, output]: [Bound; 3]) -> Result<()> {
        let (from, to, in_place) = (op.input, op.output, op.input == op.output);
        self.dispatch(&Dispatch {
            kernel: Kernel::RmsNorm { in_place },
            // One buffer cannot be bound both ways, so in place the input's binding is a stand-in.
            reads: &[if in_place { weight.buffer } else { input.buffer }, weight.buffer],
            writes: &[output.buffer],
            params: &[from.offset, from.stride, to.offset, to.stride, op.weight.offset, op.span, float(op.epsilon)],
            groups: [to.width / op.span, to.rows, 1],
        })
    }

    pub(crate) fn route(&mut self, op: &Route, [logits, routing]: [Bound; 2]) -> Result<()> {
        let (from, to) = (op.logits, op.routing);
        self.dispatch(&Dispatch {
            kernel: Kernel::Route { experts: from.width },
            reads: &[logits.buffer],
            writes: &[routing.buffer],
            params: &[from.offset, from.stride, to.offset, to.stride, to.width / 2, op.normalise.into()],
            groups: [to.rows, 1, 1],
        })
    }

    pub(crate) fn route_by_sigmoid(&mut self, op: &Route, how: SigmoidRouting, bound: [Bound; 3]) -> Result<()> {
        let ([logits, bias, routing], from, to) = (bound, op.logits, op.routing);
        self.dispatch(&Dispatch {
            kernel: Kernel::RouteBySigmoid { experts: from.width, groups: how.groups, top_k: to.width / 2 },
            reads: &[logits.buffer, bias.buffer],
            writes: &[routing.buffer],
            params: &[
                from.offset,
                from.stride,
                to.offset,
                to.stride,
                how.bias.offset,
                how.kept_groups,
                op.normalise.into(),
            ],
            groups: [to.rows, 1, 1],
        })
    }
}
