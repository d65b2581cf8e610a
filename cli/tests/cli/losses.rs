//! What a refused prompt, or a second run, must not lose.
