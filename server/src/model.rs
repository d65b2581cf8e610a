//! A loaded model, with what turns requests into its tokens.

use std::sync::{Arc, OnceLock};

use hotseat_checkpoint::{ChatTemplate, Checkpoint, Tokenizer, Weights};
use hotseat_runner::constraint::{Form, Vocabulary};
use hotseat_runner::{Engine, Sampling};
use sha2::{Digest, Sha256};

/// What applies to a request that does not say otherwise.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Defaults {
    /// How tokens are chosen.
    pub sampling: Sampling,
    /// The seed; by default a new one for each request.
    pub seed: Option<u64>,
    /// The most tokens in a reply.
    pub most_tokens: Option<usize>,
    /// Whether a reply never ends before its limit.
    pub ignore_eos: bool,
    /// Variables for the chat template.
    pub template_variables: serde_json::Map<String, serde_json::Value>,
    /// The source of a chat template to use in place of the model's own.
    pub chat_template: Option<String>,
    /// Whether a thought stays in a reply's `content`, with its tags, and does not go to `reasoning_content`.
    pub reasoning_in_content: bool,
    /// Whether a last message of the assistant's is continued. It is, unless this is `Some(false)`.
    pub prefill_assistant: Option<bool>,
    /// The strings that end a reply, for a request that names none.
    pub stops: Vec<String>,
    /// The schema or grammar that answers keep to, for a request that names none.
    pub form: Option<Form>,
    /// Whether a reply to a prompt that is no conversation has its special tokens written out.
    pub shows_special: bool,
}

/// All of a model that is not its engine, and so can be used while that is busy.
pub(crate) struct Text {
    pub(crate) tokenizer: Tokenizer,
    /// The tokens as constraints need them. It is built for the first request that has one.
    pub(crate) vocabulary: OnceLock<hotseat_runner::Result<Vocabulary>>,
    pub(crate) template: Option<ChatTemplate>,
    pub(crate) defaults: Defaults,
    /// The most requests that are answered at once.
    pub(crate) parallel: usize,
    /// Tells this model from another of the same name.
    pub(crate) fingerprint: String,
}

/// A model that is ready to answer.
pub struct Model {
    pub(crate) engine: Engine,
    pub(crate) text: Arc<Text>,
}

impl Model {
    /// Takes the engine that was loaded from a checkpoint.
    pub fn new(engine: Engine, checkpoint: &Checkpoint, defaults: Defaults) -> hotseat_checkpoint::Result<Self> {
        let tokenizer = checkpoint.tokenizer()?;
        let template = match &defaults.chat_template {
            Some(source) => Some(checkpoint.chat_template_from(source)?),
            None => checkpoint.chat_template()?,
        };
        let parallel = engine.plan().parallel();
        let fingerprint = fingerprint(&checkpoint.weights()?);
        let text = Text { tokenizer, vocabulary: OnceLock::new(), template, defaults, parallel, fingerprint };
        Ok(Self { engine, text: Arc::new(text) })
    }
}

/// A hash of each tensor's name, shape and type, and of a sample of the weights, which tells apart models that differ
/// only in their training. The sample is small, since the file may no longer be in memory.
fn fingerprint(weights: &Weights) -> String {
    const SAMPLED_MATRICES: usize = 16;
    const SAMPLED_BYTES: usize = 256;

    let mut hash = Sha256::new();
    let mut matrices = Vec::new();
    for tensor in weights.names().filter_map(|name| weights.get(name)) {
        hash.update(format!("{} {:?} {}\n", tensor.name(), tensor.shape(), tensor.dtype()));
        // A stack of experts has more dimensions, and may have to be copied to be read.
        if tensor.shape().len() == 2 {
            matrices.push(tensor);
        }
    }
    let stride = matrices.len().div_ceil(SAMPLED_MATRICES).max(1);
    for tensor in matrices.into_iter().step_by(stride) {
        // The engine has loaded, so it has no use for a tensor that cannot be read.
        let Ok(matrix) = tensor.matrix(tensor.shape()) else { continue };
        let bytes: &[u8] = matrix.bytes();
        hash.update(&bytes[..bytes.len().min(SAMPLED_BYTES)]);
    }
    hash.finalize().iter().map(|byte| format!("{byte:02x}")).collect()
}
