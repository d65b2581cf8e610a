//! The fields that keep a reply to a form.
