use std::io;
use std::path::{Path, PathBuf};

/// The result of reading a checkpoint.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a model could not be found or read.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file could not be read or written.
    #[error("{}: {cause}", path.display())]
    Io {
        /// The file.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// A file is damaged, incomplete, or asks for something that Hotseat does not have.
    #[error("{}: {problem}", path.display())]
    Invalid {
        /// The file or folder.
        path: PathBuf,
        /// The cause and the remedy.
        problem: String,
    },
    /// A tensor is absent, or not of the shape or type needed.
    #[error("tensor {name}: {problem}")]
    Tensor {
        /// Its name.
        name: String,
        /// The cause.
        problem: String,
    },
    /// A name is neither a file nor a model that could be fetched.
    #[error("model {name}: {problem}")]
    Unavailable {
        /// The name as it was given.
        name: String,
        /// The cause and the remedy.
        problem: String,
    },
    /// The tokenizer could not encode a text.
    #[error("tokenizer: {0}")]
    Tokenizer(String),
    /// A prompt has more tokens than it may.
    #[error("{tokens} tokens do not fit in the context of {most_tokens}; raise -c or shorten the prompt")]
    #[non_exhaustive]
    TooLong {
        /// Its tokens. Of a prompt that is far too long, this is an estimate.
        tokens: usize,
        /// The limit.
        most_tokens: usize,
    },
    /// The chat template is malformed, or rejects the messages.
    #[error("chat template: {0}")]
    Template(String),
    /// A request has an image, audio, a video or a file.
    #[error("`{field}`: {problem}")]
    #[non_exhaustive]
    NotText {
        /// Where it is, such as `messages[2]`.
        field: String,
        /// What it is, and the remedy.
        problem: String,
    },
    /// There is nowhere to keep quantised weights.
    #[error("this user has no cache folder; name one in HOTSEAT_CACHE")]
    NoCacheFolder,
    /// Host memory ran out.
    #[error(transparent)]
    Memory(#[from] hotseat_backend_api::Error),
}

impl Error {
    pub(crate) fn invalid(path: &Path, problem: impl ToString) -> Self {
        Self::Invalid { path: path.into(), problem: problem.to_string() }
    }

    pub(crate) fn io(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Io { path: path.into(), cause }
    }
}
