//! The rope and YaRN options.
