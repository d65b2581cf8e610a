//! Experts whose every matrix is a tensor of its own.

use hotseat_backend_api::ExpertStore;

use crate::disk::{Role, StoredExperts, StoredPart};
use crate::model::scope::Scope;
use crate::model::{Experts, Weight};
use crate::{Error, Result};

/// In safetensors, expert N's gate is `{prefix}.N.{gate}`, and likewise its up and down.
#[derive(Clone, Copy)]
pub(in crate::model) struct SeparateNames {
    pub(in crate::model) prefix: &'static str,
    pub(in crate::model) gate: &'static str,
    pub(in crate::model) up: &'static str,
    pub(in crate::model) down: &'static str,
}

/// One expert's three matrices, or their names.
struct Expert<T> {
    gate: T,
    up: T,
    down: T,
}

impl Scope<'_> {
    /// Mixtral's first GGUF files are laid out so.
    pub(super) fn has_separate_experts_in_gguf(&self) -> bool {
        self.has(("ffn_gate.0", ""))
    }

    pub(super) fn separate_experts_in_gguf(&mut self) -> Result<Experts> {
        self.separate_experts(|expert| Expert {
            gate: format!("ffn_gate.{expert}"),
            up: format!("ffn_up.{expert}"),
            down: format!("ffn_down.{expert}"),
        })
    }

    pub(super) fn separate_experts_in_safetensors(&mut self, names: SeparateNames) -> Result<Experts> {
        let SeparateNames { prefix, gate, up, down } = names;
        self.separate_experts(|expert| Expert {
            gate: format!("{prefix}.{expert}.{gate}"),
            up: format!("{prefix}.{expert}.{up}"),
            down: format!("{prefix}.{expert}.{down}"),
        })
    }

    /// `names_of` gives the names of an expert's tensors in this file's format.
    fn separate_experts(&mut self, names_of: impl Fn(usize) -> Expert<String>) -> Result<Experts> {
        let hidden = self.config().hidden;
        let first_gate = names_of(0).gate;
        let width = self.dimension((&first_gate, &first_gate), 0);
        let stored = self.locate_separate_experts(&names_of);
        let mut experts = Vec::new();
        for expert in 0..self.config().experts {
            let Expert { gate, up, down } = names_of(expert);
            experts.push(Expert {
                gate: self.weight_apart((&gate, &gate), &[width, hidden])?,
                up: self.weight_apart((&up, &up), &[width, hidden])?,
                down: self.weight_apart((&down, &down), &[hidden, width])?,
            });
        }
        self.refuse_mixed_types(&experts)?;

        let first = &experts[0];
        let shape = self.expert_shape(&first.gate, &first.up, &first.down);
        let read = move || {
            let mut matrices = Vec::new();
            for Expert { gate, up, down } in &experts {
                matrices.push([gate.read()?, up.read()?, down.read()?]);
            }
            Ok(ExpertStore::new(matrices)?.with_activation(shape.activation))
        };
        Ok(Experts { shape, make: Box::new(read), stored })
    }

    fn locate_separate_experts(&self, names_of: impl Fn(usize) -> Expert<String>) -> Option<StoredExperts> {
        let experts = self.config().experts;
        let mut parts = [Role::Gate, Role::Up, Role::Down].map(|role| StoredPart::new(role, Vec::new()));
        for expert in 0..experts {
            let Expert { gate, up, down } = names_of(expert);
            for (part, name) in parts.iter_mut().zip([gate, up, down]) {
                part.tensors.push(self.location((&name, &name))?);
            }
        }
        Some(StoredExperts { experts, parts: parts.into(), scales: Vec::new() })
    }

    /// A layer's experts share slots and kernels, so they must all be stored as the first is.
    fn refuse_mixed_types(&self, experts: &[Expert<Weight>]) -> Result<()> {
        let types_of = |expert: &Expert<Weight>| [expert.gate.dtype, expert.up.dtype, expert.down.dtype];
        let first_types = types_of(&experts[0]);
        for (index, expert) in experts.iter().enumerate() {
            let types = types_of(expert);
            if types != first_types {
                return Err(Error::Unsupported(format!(
                    "in layer {} expert 0 is stored as {first_types:?} and expert {index} as {types:?}, but a layer's experts must be alike; use a newer conversion of the model",
                    self.index,
                )));
            }
        }
        Ok(())
    }
}
