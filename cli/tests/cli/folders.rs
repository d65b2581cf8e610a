//! Which of a folder's files are read, and the limits on models and texts.
