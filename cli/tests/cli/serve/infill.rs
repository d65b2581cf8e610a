//! `/infill`, as editors use it.
