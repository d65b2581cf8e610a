//! Every kernel that is timed, under a name that stays the same from one card and one release to the next.

use anyhow::Result;
use hotseat_backend_api::DType;

use crate::Rig;
use crate::cases::{Case, fused, mixers, rowwise, streams, weights};

/// The weight types of a quick check.
pub const COMMON_TYPES: [DType; 3] = [DType::Q4_K, DType::Q6_K, DType::Q8_0];
/// The types that published models most often have their experts in. Each unpacks as it does in a dense product.
const EXPERT_TYPES: [DType; 10] = [
    DType::Q8_0,
    DType::Q6_K,
    DType::Q5_K,
    DType::Q4_K,
    DType::Q3_K,
    DType::Q2_K,
    DType::IQ4_XS,
    DType::IQ3_XXS,
    DType::IQ2_XXS,
    DType::MXFP4,
];
const KV_TYPES: [DType; 4] = [DType::F16, DType::Q8_0, DType::Q4_0, DType::F32];

/// Sets a case up for so many tokens.
type SetUp = fn(&mut Rig, usize) -> Result<Case>;

/// The operations that have one form.
const UNTYPED: [(&str, SetUp); 23] = [
    ("sparse_attention", mixers::sparse_attention),
    ("pool_keys", mixers::pool_keys),
    ("choose_pools", mixers::choose_pools),
    ("attention/latent", |rig, tokens| mixers::attention(rig, mixers::latent_heads(rig.sizes.depth), tokens)),
    ("convolve", mixers::convolve),
    ("delta_rule", mixers::delta_rule),
    ("channel_delta_rule", mixers::channel_delta_rule),
    ("add", rowwise::add),
    ("rms_norm", rowwise::rms_norm),
    ("gate", rowwise::gate),
    ("route/softmax", rowwise::route_by_softmax),
    ("route/sigmoid", rowwise::route_by_sigmoid),
    ("gather", rowwise::gather),
    ("scatter_add", rowwise::scatter_add),
    ("norm_add", rowwise::norm_add),
    ("hadamard", rowwise::hadamard),
    ("add_norm", |rig, tokens| fused::add_norm(rig, tokens).map(Case::from)),
    ("gated_norm", |rig, tokens| fused::gated_norm(rig, tokens).map(Case::from)),
    ("scaled_gate", |rig, tokens| fused::scaled_gate(rig, tokens).map(Case::from)),
    ("gate_streams", streams::gate),
    ("weigh_streams", streams::weigh),
    ("write_streams", streams::write),
    ("gate_by_match", streams::gate_by_match),
];

/// The size of a step. GPUs have different kernels for the two.
#[derive(Clone, Copy)]
enum Phase {
    /// One token.
    Decode,
    /// A [batch](crate::Sizes::batch).
    Prefill,
}

impl Phase {
    fn name(self) -> &'static str {
        match self {
            Self::Decode => "decode",
            Self::Prefill => "prefill",
        }
    }

    fn tokens(self, rig: &Rig) -> usize {
        match self {
            Self::Decode => 1,
            Self::Prefill => rig.sizes.batch,
        }
    }
}

type SetUpKernel = dyn Fn(&mut Rig) -> Result<Case>;

/// One operation, with one type and one size of step.
pub struct Kernel {
    /// The operation, any type, and the phase, as in `matmul/Q4_K/decode`.
    pub name: String,
    /// Whether a quick check has it.
    pub is_common: bool,
    set_up: Box<SetUpKernel>,
}

impl Kernel {
    fn new(name: impl Into<String>, set_up: impl Fn(&mut Rig) -> Result<Case> + 'static) -> Self {
        Self { name: name.into(), is_common: true, set_up: Box::new(set_up) }
    }

    /// Puts its weights and activations on a device.
    pub fn set_up(&self, rig: &mut Rig) -> Result<Case> {
        (self.set_up)(rig)
    }
}

fn in_both_phases(name: &str, set_up: impl Fn(&mut Rig, usize) -> Result<Case> + Copy + 'static) -> [Kernel; 2] {
    [Phase::Decode, Phase::Prefill].map(|phase| {
        Kernel::new(format!("{name}/{}", phase.name()), move |rig| {
            let tokens = phase.tokens(rig);
            set_up(rig, tokens)
        })
    })
}

/// Every operation of a back end, for one token and for a batch.
pub fn kernels() -> Vec<Kernel> {
    type SetUpTyped = fn(&mut Rig, DType, usize) -> Result<Case>;
    let attention: SetUpTyped =
        |rig, dtype, tokens| mixers::attention(rig, mixers::grouped_heads(dtype, rig.sizes.depth), tokens);
    let typed: [(&str, &[DType], SetUpTyped); 3] = [
        ("matmul", DType::ALL, weights::product),
        ("experts", &EXPERT_TYPES, weights::experts),
        ("attention", &KV_TYPES, attention),
    ];

    let mut kernels = vec![Kernel::new("bandwidth", rowwise::bandwidth)];
    for (operation, dtypes, set_up) in typed {
        for &dtype in dtypes {
            let is_common = COMMON_TYPES.contains(&dtype) || dtype == DType::F16;
            let both = in_both_phases(&format!("{operation}/{dtype}"), move |rig, tokens| set_up(rig, dtype, tokens));
            kernels.extend(both.map(|kernel| Kernel { is_common, ..kernel }));
        }
    }
    for (name, set_up) in UNTYPED {
        kernels.extend(in_both_phases(name, set_up));
    }
    kernels.push(Kernel::new("soft_cap/decode", rowwise::soft_cap));
    kernels
}
