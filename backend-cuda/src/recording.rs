//! Work that is prepared before its turn: launches with their arguments encoded, at most one read, and any operations
//! that could not be turned into launches.

use std::ops::Range;

use candle_core::Tensor;
use hotseat_backend_api::op::Matmul;
use hotseat_backend_api::{Error, MatrixId, Op, Result};

use crate::driver::{Driver, Launch, Node, Read};
use crate::kernels::{Argument, Kernel};

/// What candle's operations fail with in a recording, since they would take effect at once.
const MUST_WAIT: &str = "this cannot be recorded, and must wait for its turn";

pub(crate) fn must_wait() -> candle_core::Error {
    candle_core::Error::Msg(MUST_WAIT.into())
}

pub(crate) fn is_must_wait(error: &candle_core::Error) -> bool {
    matches!(error, candle_core::Error::Msg(message) if message == MUST_WAIT)
}

/// An operation that is only run when its turn comes, as are all that need a twin or cuBLAS.
#[derive(Clone)]
pub(crate) struct Deferred {
    op: Op<'static>,
    /// A product's matrices, which `op` cannot borrow.
    weights: Vec<MatrixId>,
}

impl Deferred {
    pub(crate) fn new(op: &Op) -> Result<Self> {
        let mut weights = Vec::new();
        let op = match *op {
            Op::Matmul(op) => {
                weights.extend_from_slice(op.weights);
                let mut without_weights = Matmul::new(op.input, &[], op.output).scaled(op.scale);
                without_weights.accumulate = op.accumulate;
                Op::Matmul(without_weights)
            }
            Op::Add(op) => Op::Add(op),
            Op::RmsNorm(op) => Op::RmsNorm(op),
            Op::Attention(op) => Op::Attention(op),
            Op::Convolve(op) => Op::Convolve(op),
            Op::DeltaRule(op) => Op::DeltaRule(op),
            Op::Gate(op) => Op::Gate(op),
            Op::Route(op) => Op::Route(op),
            Op::AddNorm(op) => Op::AddNorm(op),
            Op::GatedNorm(op) => Op::GatedNorm(op),
            Op::ScaledGate(op) => Op::ScaledGate(op),
            Op::Gather(op) => Op::Gather(op),
            Op::ScatterAdd(op) => Op::ScatterAdd(op),
            Op::NormAdd(op) => Op::NormAdd(op),
            Op::Hadamard(op) => Op::Hadamard(op),
            Op::SoftCap(op) => Op::SoftCap(op),
            Op::GateStreams(op) => Op::GateStreams(op),
            Op::WeighStreams(op) => Op::WeighStreams(op),
            Op::WriteStreams(op) => Op::WriteStreams(op),
            Op::GateByMatch(op) => Op::GateByMatch(op),
            Op::ChannelDeltaRule(op) => Op::ChannelDeltaRule(op),
            Op::PoolKeys(op) => Op::PoolKeys(op),
            Op::ChoosePools(op) => Op::ChoosePools(op),
            Op::SparseAttention(op) => Op::SparseAttention(op),
            _ => return Err(Error::Invalid(format!("{op:?} cannot be recorded"))),
        };
        Ok(Self { op, weights })
    }

    pub(crate) fn op(&self) -> Op<'_> {
        let mut op: Op = self.op;
        if let Op::Matmul(product) = &mut op {
            product.weights = &self.weights;
        }
        op
    }
}

enum Stored<D: Driver> {
    /// `words` is where its arguments are among the recording's.
    Launch {
        kernel: Kernel,
        blocks: [usize; 3],
        words: Range<usize>,
    },
    Read(Read<D>),
    Deferred(Box<Deferred>),
}

/// One of the things that a recording does.
pub(crate) enum Step<'a, D: Driver> {
    Node(Node<'a, D>),
    Deferred(&'a Deferred),
}

pub(crate) struct Recording<D: Driver> {
    steps: Vec<Stored<D>>,
    /// The arguments of all launches.
    words: Vec<u64>,
    /// What the arguments point into. Scratch memory that is outgrown thus lasts until the recording is queued.
    tensors: Vec<Tensor>,
    /// A hash of the arguments that are addresses.
    address_hash: u64,
}

impl<D: Driver> Default for Recording<D> {
    fn default() -> Self {
        Self { steps: Vec::new(), words: Vec::new(), tensors: Vec::new(), address_hash: 0 }
    }
}

impl<D: Driver> Recording<D> {
    /// Empties it, and keeps its lists' capacity for the next.
    pub(crate) fn clear(&mut self) {
        self.steps.clear();
        self.words.clear();
        self.tensors.clear();
        self.address_hash = 0;
    }

    /// Lets go of the memory that the arguments name. They can then be compared, but not launched.
    pub(crate) fn release_tensors(&mut self) {
        self.tensors.clear();
    }

    pub(crate) fn len(&self) -> usize {
        self.steps.len()
    }

    /// Takes back the steps of an operation that failed half way.
    pub(crate) fn truncate(&mut self, steps: usize) {
        self.steps.truncate(steps);
    }

    pub(crate) fn push_launch(
        &mut self,
        driver: &D,
        kernel: Kernel,
        blocks: [usize; 3],
        arguments: &[&[Argument]],
    ) -> candle_core::Result<()> {
        /// That of the FNV hash.
        const PRIME: u64 = 0x100_0000_01b3;
        let first_word = self.words.len();
        for argument in arguments.iter().copied().flatten() {
            let word = argument.encode(|tensor| driver.address(tensor))?;
            self.words.push(word);
            if let Argument::Tensor(tensor, _) = *argument {
                self.tensors.push(tensor.clone());
                self.address_hash = (self.address_hash ^ word).wrapping_mul(PRIME);
            }
        }
        self.steps.push(Stored::Launch { kernel, blocks, words: first_word..self.words.len() });
        Ok(())
    }

    pub(crate) fn push_read(&mut self, read: Read<D>) {
        self.steps.push(Stored::Read(read));
    }

    pub(crate) fn push_deferred(&mut self, op: Deferred) {
        self.steps.push(Stored::Deferred(Box::new(op)));
    }

    pub(crate) fn steps(&self) -> impl Iterator<Item = Step<'_, D>> {
        self.steps.iter().map(|step| match *step {
            Stored::Launch { kernel, blocks, ref words } => {
                Step::Node(Node::Launch(Launch { kernel, blocks, arguments: &self.words[words.clone()] }))
            }
            Stored::Read(ref read) => Step::Node(Node::Read(read)),
            Stored::Deferred(ref op) => Step::Deferred(op),
        })
    }

    /// The steps that a graph can hold.
    pub(crate) fn nodes(&self) -> impl Iterator<Item = Node<'_, D>> {
        self.steps().filter_map(|step| match step {
            Step::Node(node) => Some(node),
            Step::Deferred(_) => None,
        })
    }

    pub(crate) fn read(&self) -> Option<&Read<D>> {
        self.nodes().find_map(|node| match node {
            Node::Read(read) => Some(read),
            Node::Launch(_) => None,
        })
    }

    pub(crate) fn launches(&self) -> usize {
        self.nodes().filter(|node| matches!(node, Node::Launch(_))).count()
    }

    pub(crate) fn fits_a_graph(&self) -> bool {
        let reads_to_pageable = self.read().is_some_and(|read| D::is_pageable(&read.landing));
        self.launches() > 0 && self.nodes().count() == self.len() && !reads_to_pageable
    }

    /// Whether the two probably work on the same memory, as one layer does from token to token.
    pub(crate) fn has_addresses_of(&self, other: &Self) -> bool {
        self.address_hash == other.address_hash
    }

    /// Whether the two differ at most in their launches' grids and arguments.
    pub(crate) fn has_structure_of(&self, other: &Self) -> bool {
        let are_alike = |steps: (&Stored<D>, &Stored<D>)| match steps {
            (Stored::Launch { kernel: own, .. }, Stored::Launch { kernel: theirs, .. }) => own == theirs,
            (Stored::Read(own), Stored::Read(theirs)) => own == theirs,
            _ => false,
        };
        self.len() == other.len() && self.steps.iter().zip(&other.steps).all(are_alike)
    }
}
