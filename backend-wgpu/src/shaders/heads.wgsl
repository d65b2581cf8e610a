// The layout of the KV cache. A key or a value is some words: floats, pairs of halves, or fours of quants followed by
// a scale for each 32. Keys are [head][block][word][position] and values [head][position][word], so that threads which
// take a position each (for scores) or a dimension each (for the mix) read neighbouring words.

// The types, as dimensions in a word.
const F32 = 1u;
const F16 = 2u;
const Q8_0 = 4u;

const BLOCK = 64u;
const HEADS = KV_HEADS * GROUP;
// LATENT is the length of the value that ends a latent key, and otherwise 0.
const VALUE_DIM = LATENT + u32(LATENT == 0u) * DIM;
const KEY_WORDS = DIM / KEY_TYPE + u32(KEY_TYPE == Q8_0) * (DIM / 32u);
const VALUE_WORDS = VALUE_DIM / VALUE_TYPE + u32(VALUE_TYPE == Q8_0) * (VALUE_DIM / 32u);
// A split's result for one query: its sums, its maximum and its total weight.
const PARTIAL = VALUE_DIM + 2u;

// A key's first word. The others follow BLOCK apart.
fn key_start(blocks: u32, head: u32, position: u32) -> u32 {
    return (head * blocks + position / BLOCK) * KEY_WORDS * BLOCK + position % BLOCK;
}

fn value_start(blocks: u32, head: u32, position: u32) -> u32 {
    return (head * blocks * BLOCK + position) * VALUE_WORDS;
}
