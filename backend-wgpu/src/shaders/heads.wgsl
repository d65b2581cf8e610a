// The layout of the KV cache. A key or a value is some words:
//
//     F32    a float each
//     F16    two halves each
//     Q8_0   four quants each, and then a float's scale for each 32
//     Q4_0   eight quants each, the first in the lowest bits, and then a half's scale for each 32
//
// Keys are [head][block][word][slot] and values [head][slot][word], so that threads which take a position each (for
// scores) or a dimension each (for the mix) read neighbouring words. Keys that are also the values, or that are read a
// few positions at a time, lie as values do: they are WHOLE_KEYS.
//
// A position's slot is its remainder by the capacity, which is the position itself unless the cache is a ring.

// The types, as dimensions in a word.
const F32 = 1u;
const F16 = 2u;
const Q8_0 = 4u;
const Q4_0 = 8u;

const BLOCK = 64u;
const HEADS = KV_HEADS * GROUP;
// LATENT is the length of the value that ends a latent key, and otherwise 0.
const VALUE_DIM = LATENT + u32(LATENT == 0u) * DIM;
// Where a value lies in its key, the dimensions before it.
const BEFORE_VALUE = u32(VALUES_IN_KEYS) * (DIM - VALUE_DIM);
const STORED_VALUE_DIM = BEFORE_VALUE + VALUE_DIM;

// The words before the scales, and all of them.
const KEY_SCALES_AT = DIM / KEY_TYPE;
const KEY_WORDS = KEY_SCALES_AT + u32(KEY_TYPE == Q8_0) * (DIM / 32u) + u32(KEY_TYPE == Q4_0) * ((DIM + 32u) / 64u);
const VALUE_SCALES_AT = STORED_VALUE_DIM / VALUE_TYPE;
const VALUE_WORDS = VALUE_SCALES_AT + u32(VALUE_TYPE == Q8_0) * (STORED_VALUE_DIM / 32u)
    + u32(VALUE_TYPE == Q4_0) * ((STORED_VALUE_DIM + 32u) / 64u);
// From one word of a key to the next.
const KEY_GAP = u32(WHOLE_KEYS) + u32(!WHOLE_KEYS) * BLOCK;

// A split's result for one query: its sums, its maximum and its total weight.
const PARTIAL = VALUE_DIM + 2u;

fn key_start(blocks: u32, head: u32, slot: u32) -> u32 {
    if WHOLE_KEYS { return (head * blocks * BLOCK + slot) * KEY_WORDS; }
    return (head * blocks + slot / BLOCK) * KEY_WORDS * BLOCK + slot % BLOCK;
}

fn value_start(blocks: u32, head: u32, slot: u32) -> u32 {
    return (head * blocks * BLOCK + slot) * VALUE_WORDS;
}

// A Q4_0 key's or value's four dimensions from `4 × four` on, given the words with their quants and their scale.
fn four_of_nibbles(quants: u32, scales: u32, four: u32) -> vec4<f32> {
    let nibbles = (vec4(quants >> (four % 2u * 16u)) >> vec4(0u, 4u, 8u, 12u)) & vec4(15u);
    return (vec4<f32>(nibbles) - 8.0) * unpack2x16float(scales >> (four / 8u % 2u * 16u)).x;
}
