//! Operations that treat each token by itself.

use hotseat_backend_api::Result;
use hotseat_backend_api::op::{RmsNorm, Route};

use super::{Bound, Executor};
use crate::kernels::{Dispatch, Kernel, float};

impl Executor {
    /// `Add` or `Gate`: one thread for each element of the output.
    pub(crate) fn elementwise(&mut self, kernel: Kernel, input: Bound, output: Bound) -> Result<()> {
        let (from, to) = (input.view, output.view);
        self.dispatch(&Dispatch {
            kernel,
            reads: &[input.buffer],
            writes: &[output.buffer],
            params: &[from.offset, from.stride, to.offset, to.stride, to.width],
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
}
