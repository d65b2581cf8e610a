/// A policy, a size or a trace that cannot be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No policy is registered under the name.
    #[error("unknown cache policy `{name}`; choose from {known}")]
    #[non_exhaustive]
    UnknownPolicy {
        /// The name that was asked for.
        name: String,
        /// The names that exist.
        known: String,
    },
    /// The policy exists, but not with these parameters or inputs.
    #[error("cache policy `{policy}`: {problem}")]
    #[non_exhaustive]
    Unusable {
        /// The policy's name.
        policy: String,
        /// The cause and the remedy.
        problem: String,
    },
    /// A trace could not be read or written.
    #[error(transparent)]
    Io(#[from] std::io::Error),
    /// A trace is damaged, or is none. The text names the line and the cause.
    #[error("{0}")]
    Trace(String),
    /// A cache size is malformed, or too small for the trace.
    #[error("cache size `{size}`: {problem}")]
    #[non_exhaustive]
    Size {
        /// The size as it was given.
        size: String,
        /// The cause and the remedy.
        problem: String,
    },
}
