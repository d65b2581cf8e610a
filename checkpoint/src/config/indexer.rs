//! The settings of sparse attention.

use hotseat_backend_api::op::{LARGEST_POOL, LONGEST_INDEX_KEY};

use super::Parsed;
use super::settings::Settings;

/// What `layer_types` may call the layers of a model that has an indexer. All but the first mean the same there.
const LAYER_TYPES: [&str; 5] =
    ["linear_attention", "indexed_attention", "full_attention", "deepseek_sparse_attention", "qwen_sparse_attention"];

/// The sizes of an indexer, which chooses the pools of earlier tokens that sparse attention sees.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Indexer {
    /// Query heads.
    pub heads: usize,
    /// The length of a query or a key.
    pub key_dim: usize,
    /// The consecutive tokens that share a key.
    pub pool: usize,
    /// The pools that a token sees, beside its own unfinished one.
    pub budget: usize,
    /// The epsilon of the norm on its keys.
    pub norm_epsilon: f32,
}

impl Indexer {
    pub(super) fn read(settings: &Settings, pool: usize, norm_epsilon: f32) -> Parsed<Self> {
        settings.choices(("", &["layer_types"]), &LAYER_TYPES)?;
        settings.choice(("", &["indexer_kv_heads"]), &["1"])?;
        let heads = settings.size(("attention.indexer.head_count", &["indexer_n_heads", "index_n_heads"]), None)?;
        let key_dim = ("attention.indexer.key_length", &["indexer_head_dim", "index_head_dim"][..]);
        let key_dim = settings.size_within(key_dim, 8..=LONGEST_INDEX_KEY)?;
        let tokens = settings.size(("attention.indexer.top_k", &["indexer_budget", "index_topk"]), None)?;
        if !pool.is_power_of_two() || pool > LARGEST_POOL || !tokens.is_multiple_of(pool) {
            return Err(format!(
                "its indexer chooses {tokens} tokens in pools of {pool}, and only whole pools of a power of two up to \
                 {LARGEST_POOL} are supported"
            ));
        }
        Ok(Self { heads, key_dim, pool, budget: tokens / pool, norm_epsilon })
    }
}
