//! The built-in policies, one to a file. Each file starts with its rule for a whole event.

mod lru;
mod pinned;
mod slru;

use crate::PolicyKind;

pub(crate) const DEFAULT: &str = "slru";

pub(crate) fn builtin() -> Vec<PolicyKind> {
    vec![lru::kind(), slru::kind(), pinned::kind()]
}
