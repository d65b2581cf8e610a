// The layout of the KV cache, in pairs of dimensions. A pair is one word in half precision and two in single.
// Keys are [head][block][pair][position] and values [head][position][pair], so that threads which take a position
// each (for scores) or a dimension each (for the mix) read neighbouring words.

const BLOCK = 64u;
const PAIRS = DIM / 2u;
const HEADS = KV_HEADS * GROUP;
// A split's result for one query: its sums, its maximum and its total weight.
const PARTIAL = DIM + 2u;

fn key_index(blocks: u32, head: u32, position: u32, pair: u32) -> u32 {
    return ((head * blocks + position / BLOCK) * PAIRS + pair) * BLOCK + position % BLOCK;
}

fn value_index(blocks: u32, head: u32, position: u32, pair: u32) -> u32 {
    return (head * blocks * BLOCK + position) * PAIRS + pair;
}
