//! `bench`: its text, its rows and its baselines.
