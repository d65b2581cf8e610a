//! A loaded model, with what turns requests into its tokens.

use std::sync::{Arc, OnceLock};

use hotseat_checkpoint::{ChatTemplate, Checkpoint, Tokenizer, Weights};
use hotseat_runner::constraint::{Form, Vocabulary};
use hotseat_runner::{Engine, Sampling};
use serde_json::{Value, json};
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
    pub template_variables: serde_json::Map<String, Value>,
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
    /// Whether a prompt resumes from a start that has been computed before. It does, unless this is `Some(false)`.
    pub reuses_prompt: Option<bool>,
    /// Whether `/infill` puts the text after the cursor before the text in front of it, as some models were trained.
    pub infills_suffix_first: bool,
    /// The most tokens that `/infill` takes from around the cursor; by default 2,048.
    pub infill_window: Option<usize>,
}

impl Defaults {
    /// The settings for sampling, under llama-server's names.
    pub(crate) fn report(&self) -> Value {
        let sampling = &self.sampling;
        let most_tokens = self.most_tokens.map_or(-1, |most| most as i64);
        json!({
            "n_predict": most_tokens,
            "max_tokens": most_tokens,
            "seed": self.seed.unwrap_or(u32::MAX.into()),
            "ignore_eos": self.ignore_eos,
            "temperature": decimal(sampling.temperature),
            "top_k": sampling.top_k,
            "top_p": decimal(sampling.top_p),
            "min_p": decimal(sampling.min_p),
            "repeat_last_n": i64::try_from(sampling.penalty_window).unwrap_or(-1),
            "repeat_penalty": decimal(sampling.repeat_penalty),
            "presence_penalty": decimal(sampling.presence_penalty),
            "frequency_penalty": decimal(sampling.frequency_penalty),
        })
    }
}

/// The number as its user wrote it: 0.95, where widening would give 0.949999988079071.
fn decimal(number: f32) -> f64 {
    number.to_string().parse().unwrap_or(number.into())
}

/// All of a model that is not its engine, and so can be used while that is busy.
pub(crate) struct Text {
    pub(crate) tokenizer: Tokenizer,
    /// The tokens as constraints need them. It is built for the first request that has one.
    pub(crate) vocabulary: OnceLock<hotseat_runner::Result<Vocabulary>>,
    /// The bytes of each token, which the `infill` sampler compares. They are listed for the first request that names it.
    pub(crate) token_texts: OnceLock<Arc<[Vec<u8>]>>,
    /// The texts of the tokens that the model's files call BOS and EOS.
    pub(crate) bos_token: Option<String>,
    pub(crate) eos_token: Option<String>,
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
        let text = Text {
            tokenizer,
            vocabulary: OnceLock::new(),
            token_texts: OnceLock::new(),
            bos_token: named_token(checkpoint, "bos_token")?,
            eos_token: named_token(checkpoint, "eos_token")?,
            template,
            defaults,
            parallel,
            fingerprint,
        };
        Ok(Self { engine, text: Arc::new(text) })
    }
}

/// The text that a chat template gets for a variable such as `eos_token`, if the model declares that token.
fn named_token(checkpoint: &Checkpoint, variable: &str) -> hotseat_checkpoint::Result<Option<String>> {
    let text = checkpoint.chat_template_from(&["{{ ", variable, " }}"].concat())?.render(&json!({}))?;
    Ok((!text.is_empty()).then_some(text))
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
