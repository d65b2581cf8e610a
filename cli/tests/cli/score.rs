//! `score`: windows, base files and KL divergence.
