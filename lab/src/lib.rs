//! Studies of cache policies: sweeps, predictions, plots and exports.
