//! `plan`, for a machine that is described.
