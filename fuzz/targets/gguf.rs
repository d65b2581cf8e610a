#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| _ = hotseat::fuzzing::gguf(bytes));
