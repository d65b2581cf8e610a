//! Other APIs.
