//! The sources that are built in, one to a file.

mod head;
mod look_up;
mod model;

pub(super) use head::PredictionHead;
pub(super) use look_up::LookUp;
pub(super) use model::{DraftModel, check_vocabulary};
