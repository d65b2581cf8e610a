//! One matrix of every expert of a layer, and the open tensors that hold it.

use std::ops::Range;
use std::sync::Arc;

use hotseat_backend_api::{DType, ExpertShape};
use hotseat_checkpoint::location::{Location, Order, Place};

use super::file::DiskFile;
use super::{DiskError, Files, Role, StoredPart};

/// A tensor in an open file.
pub(super) struct OpenTensor {
    pub(super) name: String,
    pub(super) file: Arc<DiskFile>,
    pub(super) offset: u64,
}

impl OpenTensor {
    fn open(name: &str, start: &Place, files: &mut Files) -> Result<Self, DiskError> {
        Ok(Self { name: name.into(), file: files.open(&start.file, name)?, offset: start.offset })
    }
}

/// An [`Order`] whose files are open.
pub(super) enum OpenOrder {
    Rows,
    Transposed,
    Nibbles { exponents: OpenTensor },
}

/// What a file has of one or more experts' matrices.
pub(super) struct Holder {
    pub(super) weights: OpenTensor,
    pub(super) order: OpenOrder,
}

impl Holder {
    fn open(location: &Location, files: &mut Files) -> Result<Self, DiskError> {
        let order = match &location.order {
            Order::Rows => OpenOrder::Rows,
            Order::Transposed => OpenOrder::Transposed,
            Order::Nibbles { exponents_name, exponents } => {
                OpenOrder::Nibbles { exponents: OpenTensor::open(exponents_name, exponents, files)? }
            }
        };
        Ok(Self { weights: OpenTensor::open(&location.name, &location.start, files)?, order })
    }
}

/// The same matrix of every expert of a layer: the gate, the up, both together, or the down.
pub(super) struct Part {
    pub(super) role: Role,
    pub(super) dtype: DType,
    /// Of one expert.
    pub(super) rows: usize,
    pub(super) cols: usize,
    pub(super) is_interleaved: bool,
    /// One for all experts, or one for each.
    holders: Vec<Holder>,
    biases: Option<Arc<[f32]>>,
}

impl Part {
    pub(super) fn open(shape: &ExpertShape, stored: &StoredPart, files: &mut Files) -> Result<Self, DiskError> {
        let [gate_type, up_type, down_type] = shape.dtypes;
        let dtype = match stored.role {
            Role::Gate | Role::GateAndUp => gate_type,
            Role::Up => up_type,
            Role::Down => down_type,
        };
        let rows = match stored.role {
            Role::Gate | Role::Up => shape.width,
            Role::GateAndUp => 2 * shape.width,
            Role::Down => shape.hidden,
        };
        let cols = if stored.role == Role::Down { shape.width } else { shape.hidden };
        let holders = stored.tensors.iter().map(|location| Holder::open(location, files)).collect::<Result<_, _>>()?;
        let StoredPart { role, is_interleaved, .. } = *stored;
        Ok(Self { role, dtype, rows, cols, is_interleaved, holders, biases: stored.biases.clone() })
    }

    pub(super) fn row_bytes(&self) -> usize {
        self.dtype.row_bytes(self.cols)
    }

    /// The size of one expert's matrix.
    pub(super) fn bytes(&self) -> usize {
        self.rows * self.row_bytes()
    }

    /// What holds an expert's matrix, and how many others come before it there.
    pub(super) fn holder_of(&self, expert: usize) -> (&Holder, usize) {
        match &self.holders[..] {
            [stack] => (stack, expert),
            each => (&each[expert], 0),
        }
    }

    /// Whether the file's bytes must be reordered to be the matrix's rows.
    pub(super) fn is_reordered(&self, expert: usize) -> bool {
        let (holder, _) = self.holder_of(expert);
        self.is_interleaved || !matches!(holder.order, OpenOrder::Rows)
    }

    /// The bytes of its file that hold an expert's weights, leaving out any exponents that are kept apart.
    pub(super) fn file_range(&self, expert: usize) -> Range<u64> {
        let (holder, index) = self.holder_of(expert);
        let exponents = match holder.order {
            OpenOrder::Nibbles { .. } => self.rows * self.cols / self.dtype.block_weights(),
            OpenOrder::Rows | OpenOrder::Transposed => 0,
        };
        let len = (self.bytes() - exponents) as u64;
        let start = holder.weights.offset + index as u64 * len;
        start..start + len
    }

    /// Empty if this matrix has none.
    pub(super) fn biases(&self, expert: usize) -> &[f32] {
        self.biases.as_ref().map_or(&[], |biases| &biases[expert * self.rows..][..self.rows])
    }

    /// The file of each tensor's weights.
    pub(super) fn files(&self) -> impl Iterator<Item = &Arc<DiskFile>> {
        self.holders.iter().map(|holder| &holder.weights.file)
    }
}
