//! An expert layer's weights, taken from candle's tensors.

use candle_core::quantized::QTensor;
use hotseat_backend_api::{DType, ExpertStore, HostBytes, Layout, Matrix};

use crate::{Error, Result};

/// One layer's router and experts.
#[derive(Clone, Debug)]
pub struct ExpertWeights {
    pub(super) router: Matrix,
    pub(super) experts: ExpertStore,
}

/// Copies a tensor that must have `rank` dimensions, as rows of its last.
fn matrix(tensor: &QTensor, rank: usize) -> Result<Matrix> {
    let dims = tensor.shape().dims();
    // candle calls `Q4_K` `Q4K`.
    let type_name = format!("{:?}", tensor.dtype());
    let dtype = DType::ALL.iter().find(|dtype| dtype.to_string().replace("_K", "K") == type_name);
    match (dtype, dims) {
        (Some(&dtype), [outer @ .., cols]) if dims.len() == rank => {
            let bytes = HostBytes::copy_of(&tensor.data()?)?;
            Ok(Matrix::new(dtype, outer.iter().product(), *cols, Layout::Rows, bytes)?)
        }
        _ => Err(Error::Unsupported(format!(
            "a tensor of {dims:?} in {type_name} was given for {rank} dimensions of a weight type"
        ))),
    }
}

impl ExpertWeights {
    /// Copies a router of `[experts, hidden]`, gates and ups of `[experts, width, hidden]`, and downs of
    /// `[experts, hidden, width]`. Floats are given as a `QTensor` of their own type.
    pub fn new(router: &QTensor, gate: &QTensor, up: &QTensor, down: &QTensor) -> Result<Self> {
        let router = matrix(router, 2)?;
        let gates = matrix(gate, 3)?;
        let ups = matrix(up, 3)?;
        let downs = matrix(down, 3)?;
        let count = router.rows();
        let counts_agree = [gate, up, down].iter().all(|stack| stack.shape().dims()[0] == count);
        if !counts_agree || gates.cols() != router.cols() {
            return Err(Error::Unsupported("the router and the experts differ in number or width".into()));
        }

        let mut experts = Vec::new();
        for expert in 0..count {
            let own_rows = |stack: &Matrix| {
                let rows = stack.rows() / count;
                stack.slice_rows(expert * rows..(expert + 1) * rows)
            };
            experts.push([own_rows(&gates)?, own_rows(&ups)?, own_rows(&downs)?]);
        }
        Ok(Self { router: router.to_tiled()?, experts: ExpertStore::new(experts)?.to_tiled()? })
    }
}
