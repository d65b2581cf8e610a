//! The raw routes, as evaluation harnesses use them.
