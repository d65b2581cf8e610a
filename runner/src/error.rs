/// The result of loading or running a model.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a model could not be loaded or run.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The model's files could not be read.
    #[error(transparent)]
    Checkpoint(#[from] hotseat_checkpoint::Error),
    /// A device failed, or declined.
    #[error(transparent)]
    Backend(#[from] hotseat_backend_api::Error),
    /// The cache policy cannot be used.
    #[error(transparent)]
    Cache(#[from] hotseat_cache_policies::Error),
    /// Logits could not be made into a tensor, or read from one.
    #[error(transparent)]
    Tensor(#[from] candle_core::Error),
    /// The model is of a family, or has a part, that Hotseat does not run.
    #[error("{0}")]
    Unsupported(String),
    /// A device was named that is not there.
    #[error("there is no device `{name}`; this machine has {present}{}", trouble.as_ref().map(|trouble| format!(" ({trouble})")).unwrap_or_default())]
    #[non_exhaustive]
    NoSuchDevice {
        /// The name as it was given.
        name: String,
        /// The ids that exist.
        present: String,
        /// What its back end says is wrong.
        trouble: Option<String>,
    },
    /// The options contradict the model, the device or each other. The text has the remedy.
    #[error("{0}")]
    Options(String),
    /// More tokens than the context holds.
    #[error("{needed} tokens do not fit in the context of {context}; raise -c or shorten the prompt")]
    #[non_exhaustive]
    ContextFull {
        /// Those already in it, and the new ones.
        needed: usize,
        /// Its length.
        context: usize,
    },
    /// An id that the model has no embedding for.
    #[error("token {token} is beyond the model's vocabulary of {vocabulary}")]
    #[non_exhaustive]
    UnknownToken {
        /// The id.
        token: u32,
        /// The number of ids.
        vocabulary: usize,
    },
    /// There is nothing to predict from.
    #[error("the prompt has no tokens")]
    EmptyPrompt,
    /// A step failed part of the way through a recurrent model, or a prompt after it had overwritten a window.
    #[error("an earlier step failed and left the model's state undefined; truncate the sequence before extending it")]
    StateLost,
    /// The cache policy, or a back end, panicked. If that was within a step, steps fail until the cache is reset.
    #[error("the cache policy or a back end panicked: {0}")]
    Panicked(String),
    /// The trace could not be written.
    #[error("cannot write the trace: {0}")]
    Trace(std::io::Error),
    /// The model computed an infinity or a NaN, and its KV cache is not the cause.
    #[error("the model's activations are not finite; its weights are probably damaged, so download them again")]
    NotFinite,
    /// [`Interrupt::raise`](crate::Interrupt::raise) was called.
    #[error("interrupted")]
    Interrupted,
    /// A tensor was given for tokens that cannot be token ids.
    #[error("tokens must be a tensor of shape [tokens] whose values are ids, but {0}")]
    NotTokens(String),
    /// A step's segments have more tokens than its buffers have rows.
    #[error("a step of {tokens} tokens exceeds the micro-batch of {micro_batch}; split it, or raise -ub")]
    #[non_exhaustive]
    StepTooLarge {
        /// The tokens of all its segments.
        tokens: usize,
        /// The most that a step may have.
        micro_batch: usize,
    },
    /// A sequence, or a saved one, was given to a runner that did not make it.
    #[error("the sequence belongs to another runner; use it with the one that made it")]
    ForeignSequence,
    /// The model's prediction head is needed, and was not loaded.
    #[error(
        "no prediction head is loaded; use a file that has one or give one with -md, and name draft-mtp in --spec-type"
    )]
    NoPredictionHead,
    /// A schema or a grammar is invalid or too large, or a reply could not be kept to it. The text has the cause.
    #[error("{0}")]
    Constraint(String),
    /// An expert could not be read from its file.
    #[error(transparent)]
    Disk(#[from] crate::DiskError),
    /// The model computed an infinity or a NaN, and a key or a value seems to have been too large for half precision.
    #[error(
        "the model's activations are not finite; its keys or values seem too large for the KV cache, so give \
         -ctk f32 -ctv f32"
    )]
    KvOverflow,
}
