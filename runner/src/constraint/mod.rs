//! Keeping a reply to a form.
