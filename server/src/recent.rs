//! The cache over its recent tokens.
