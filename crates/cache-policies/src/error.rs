/// A policy or a size that cannot be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No policy is registered under the name.
    #[error("unknown cache policy `{name}`; choose from {known}")]
    UnknownPolicy {
        /// The name that was asked for.
        name: String,
        /// The names that exist.
        known: String,
    },
    /// The policy exists, but not with these parameters or inputs.
    #[error("cache policy `{policy}`: {problem}")]
    Unusable {
        /// The policy's name.
        policy: String,
        /// The cause and the remedy.
        problem: String,
    },
}
