//! Experts that share tensors of the shape `[experts, rows, columns]`.
//!
//! ```text
//! stacked   gate:    | gate 0 | gate 1 | …        up: | up 0 | up 1 | …       down: | down 0 | down 1 | …
//! fused     gate_up: | gate 0   up 0 | gate 1   up 1 | …                      down: | down 0 | down 1 | …
//! ```

use std::sync::Arc;

use hotseat_backend_api::{ExpertShape, ExpertStore, Matrix};
use hotseat_checkpoint::location::Location;

use super::Mixture;
use crate::Result;
use crate::disk::{Role, StoredExperts, StoredPart};
use crate::model::scope::{Names, Scope};
use crate::model::{Experts, Weight};

/// What safetensors call the two tensors of the fused layout.
#[derive(Clone, Copy)]
pub(in crate::model) struct FusedNames {
    pub(in crate::model) gate_up: &'static str,
    pub(in crate::model) down: &'static str,
}

const GATE_UP_IN_GGUF: &str = "ffn_gate_up_exps";
const DOWN_IN_GGUF: &str = "ffn_down_exps";

/// The same rows of every expert, one expert after another.
struct Stack {
    weight: Weight,
    /// Absent if the tensor is in no file.
    location: Option<Location>,
    /// Whether the file has the rows of gate and up in turns, which `weight` and `biases` no longer do.
    is_interleaved: bool,
    rows_per_expert: usize,
    /// One for each row.
    biases: Option<Arc<[f32]>>,
    /// For each expert a factor on its product.
    scales: Option<Vec<f32>>,
}

impl Stack {
    /// Each expert's rows. They are cut from the tensor without a copy.
    fn read_by_expert(&self) -> Result<Vec<Matrix>> {
        let all = self.weight.read()?;
        let starts = (0..all.rows()).step_by(self.rows_per_expert.max(1));
        starts.map(|start| Ok(all.slice_rows(start..start + self.rows_per_expert)?)).collect()
    }

    fn biases_of(&self, expert: usize) -> &[f32] {
        match &self.biases {
            Some(biases) => &biases[expert * self.rows_per_expert..][..self.rows_per_expert],
            None => &[],
        }
    }

    fn scale_of(&self, expert: usize) -> f32 {
        self.scales.as_ref().map_or(1.0, |scales| scales[expert])
    }

    fn stored_as(&self, role: Role) -> Option<StoredPart> {
        let part = StoredPart::new(role, vec![self.location.clone()?]);
        Some(StoredPart { is_interleaved: self.is_interleaved, biases: self.biases.clone(), ..part })
    }

    /// Reorders each expert's rows from `gate, up, gate, up, …` to all of the gate's and then all of the up's.
    fn separate_gate_from_up(&mut self) {
        let rows_per_expert = self.rows_per_expert;
        let width = rows_per_expert / 2;
        let source_of = move |row: usize| {
            let first_of_expert = row - row % rows_per_expert;
            let is_up = row % rows_per_expert >= width;
            first_of_expert + 2 * (row % width) + usize::from(is_up)
        };
        self.is_interleaved = true;
        self.weight = self.weight.gather(self.weight.rows, source_of);
        if let Some(biases) = &mut self.biases {
            *biases = (0..biases.len()).map(|row| biases[source_of(row)]).collect();
        }
    }
}

/// All the tensors of a layer's experts.
enum Stacks {
    Apart { gate: Stack, up: Stack, down: Stack },
    Fused { gate_up: Stack, down: Stack },
}

impl Stacks {
    /// In the order in which an [`ExpertStore`] keeps an expert's biases: gate, up, down.
    fn in_order(&self) -> Vec<&Stack> {
        match self {
            Self::Apart { gate, up, down } => vec![gate, up, down],
            Self::Fused { gate_up, down } => vec![gate_up, down],
        }
    }

    /// Each expert's gate, up and down.
    fn read_matrices(&self, width: usize) -> Result<Vec<[Matrix; 3]>> {
        let mut experts = Vec::new();
        match self {
            Self::Apart { gate, up, down } => {
                let gates_and_ups = gate.read_by_expert()?.into_iter().zip(up.read_by_expert()?);
                for ((gate, up), down) in gates_and_ups.zip(down.read_by_expert()?) {
                    experts.push([gate, up, down]);
                }
            }
            Self::Fused { gate_up, down } => {
                for (gate_up, down) in gate_up.read_by_expert()?.into_iter().zip(down.read_by_expert()?) {
                    experts.push([gate_up.slice_rows(0..width)?, gate_up.slice_rows(width..2 * width)?, down]);
                }
            }
        }
        Ok(experts)
    }

    fn scales_of(&self, expert: usize) -> [f32; 3] {
        let gate_up_down = match self {
            Self::Apart { gate, up, down } => [gate, up, down],
            Self::Fused { gate_up, down } => [gate_up, gate_up, down],
        };
        gate_up_down.map(|stack| stack.scale_of(expert))
    }

    fn read(&self, shape: ExpertShape) -> Result<ExpertStore> {
        let mut store = ExpertStore::new(self.read_matrices(shape.width)?)?.with_activation(shape.activation);
        if shape.scaled {
            let scales = (0..store.experts()).map(|expert| self.scales_of(expert)).collect();
            store = store.with_scales(scales)?;
        }
        if !shape.biased {
            return Ok(store);
        }
        let mut biases = Vec::new();
        for expert in 0..store.experts() {
            for stack in self.in_order() {
                biases.extend_from_slice(stack.biases_of(expert));
            }
        }
        Ok(store.with_biases(biases)?)
    }

    /// Returns nothing if a tensor is in no file.
    fn stored(&self, experts: usize) -> Option<StoredExperts> {
        let parts = match self {
            Self::Apart { gate, up, down } => {
                vec![gate.stored_as(Role::Gate)?, up.stored_as(Role::Up)?, down.stored_as(Role::Down)?]
            }
            Self::Fused { gate_up, down } => vec![gate_up.stored_as(Role::GateAndUp)?, down.stored_as(Role::Down)?],
        };
        Some(StoredExperts { experts, parts, scales: (0..experts).map(|expert| self.scales_of(expert)).collect() })
    }

    fn into_experts(self, experts: usize, mut shape: ExpertShape) -> Experts {
        shape.biased = self.in_order().iter().any(|stack| stack.biases.is_some());
        shape.scaled = self.in_order().iter().any(|stack| stack.scales.is_some());
        let stored = self.stored(experts);
        Experts { shape, make: Box::new(move || self.read(shape)), stored }
    }
}

impl Scope<'_> {
    /// Only GGUF has this layout.
    pub(super) fn stacked_experts(&mut self) -> Result<Experts> {
        let hidden = self.config().hidden;
        let width = self.dimension((DOWN_IN_GGUF, ""), 2);
        let gate = self.stack(("ffn_gate_exps", ""), width, hidden)?;
        let up = self.stack(("ffn_up_exps", ""), width, hidden)?;
        let down = self.stack((DOWN_IN_GGUF, ""), hidden, width)?;
        let shape = self.expert_shape(&gate.weight, &up.weight, &down.weight);
        Ok(Stacks::Apart { gate, up, down }.into_experts(self.config().experts, shape))
    }

    pub(super) fn has_fused_experts(&self, mixture: &Mixture) -> bool {
        self.has((GATE_UP_IN_GGUF, mixture.fused.gate_up))
    }

    pub(super) fn fused_experts(&mut self, mixture: &Mixture) -> Result<Experts> {
        let hidden = self.config().hidden;
        let down_names = (DOWN_IN_GGUF, mixture.fused.down);
        let width = self.dimension(down_names, 2);
        let mut down = self.stack(down_names, hidden, width)?;
        if let Some(name) = mixture.result_scales
            && !self.is_gguf()
        {
            down.scales = Some(self.values(("", name), &[self.config().experts])?);
        }
        let mut gate_up = self.stack((GATE_UP_IN_GGUF, mixture.fused.gate_up), 2 * width, hidden)?;
        if mixture.interleaved && !self.is_gguf() {
            gate_up.separate_gate_from_up();
        }
        let shape = self.expert_shape(&gate_up.weight, &gate_up.weight, &down.weight);
        Ok(Stacks::Fused { gate_up, down }.into_experts(self.config().experts, shape))
    }

    fn stack(&mut self, names: Names, rows_per_expert: usize, columns: usize) -> Result<Stack> {
        let experts = self.config().experts;
        let location = self.location(names);
        let weight = self.weight_apart(names, &[experts, rows_per_expert, columns])?;
        let biases = self.bias(names, &[experts, rows_per_expert])?.map(Arc::from);
        let scales = self.scales(names, experts)?;
        Ok(Stack { weight, location, is_interleaved: false, rows_per_expert, biases, scales })
    }
}
