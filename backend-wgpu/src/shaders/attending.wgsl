// What attend.wgsl and attend_matrices.wgsl share. A dispatch's x counts groups of QUERY_ROWS query rows, its y KV
// heads, and its z splits, from `first_split` on.
//
// The kernels walk through *places*. In plain attention a place is a position. In sparse attention each token has
// places of its own: those of its chosen pools without gaps, and then those of its unfinished pool.

// For sparse attention: where each token's pools are listed, how many it has, and the logarithm of their size.
struct Chosen { offset: u32, stride: u32, budget: u32, pool_bits: u32 }

struct Params {
    rope: Rope,
    output_offset: u32, output_stride: u32,
    splits: u32, first_split: u32, tokens: u32, blocks_per_split: u32, scale: f32,
    window: u32, sinks_offset: u32, has_sinks: u32,
    chosen: Chosen,
}
var<immediate> params: Params;

@group(0) @binding(2) var<storage, read> keys: array<u32>;
@group(0) @binding(4) var<storage, read> sinks: array<f32>;
@group(0) @binding(5) var<storage, read> chosen: array<f32>;
@group(0) @binding(6) var<storage, read_write> output: array<f32>;
@group(0) @binding(7) var<storage, read_write> partials: array<f32>;

// Below any score. It stands in for minus infinity, which fast maths may not keep.
const LOWEST = -1e30;

// A workgroup's first query row, and the first that it may not take.
struct QueryRows { first: u32, end: u32 }

// In sparse attention no two tokens share their places, and so none share a workgroup.
fn rows_of_workgroup(index: u32) -> QueryRows {
    if !IS_SPARSE { return QueryRows(index * QUERY_ROWS, params.tokens * GROUP); }
    const WORKGROUPS_PER_TOKEN = (GROUP + QUERY_ROWS - 1u) / QUERY_ROWS;
    let token = index / WORKGROUPS_PER_TOKEN;
    return QueryRows(token * GROUP + index % WORKGROUPS_PER_TOKEN * QUERY_ROWS, (token + 1u) * GROUP);
}

fn within_pool(place: u32) -> u32 {
    return place & ((1u << params.chosen.pool_bits) - 1u);
}

// The last place that a query row sees.
fn last_seen(row: u32) -> u32 {
    let position = params.rope.position + row / GROUP;
    if !IS_SPARSE { return position; }
    return (params.chosen.budget << params.chosen.pool_bits) + within_pool(position + 1u) - 1u;
}

// The slot of place `first + offset`, both being in one block. It is within the cache even if the row does not see it.
fn slot_of(row: u32, first: u32, offset: u32) -> u32 {
    if !IS_SPARSE { return first % (params.rope.capacity_blocks * BLOCK) + offset; }
    let token = row / GROUP;
    let position = params.rope.position + token;
    let complete_pools = (position + 1u) >> params.chosen.pool_bits;
    let nth = (first + offset) >> params.chosen.pool_bits;
    let listed = chosen[params.chosen.offset + token * params.chosen.stride + min(nth, params.chosen.budget - 1u)];
    let pool = select(complete_pools, min(u32(listed), complete_pools - 1u), nth < params.chosen.budget);
    return min((pool << params.chosen.pool_bits) + within_pool(first + offset), position);
}

fn query_at(kv_head: u32, row: u32, dimension: u32) -> f32 {
    return rotated(row / GROUP, query_column(kv_head * GROUP + row % GROUP, dimension), dimension);
}

fn key_word(start: u32, word: u32) -> u32 {
    return keys[start + word * KEY_GAP];
}

fn four_of_key(start: u32, four: u32) -> vec4<f32> {
    let word = 4u * four / KEY_TYPE;
    let first = key_word(start, word);
    if KEY_TYPE == F16 {
        return vec4(unpack2x16float(first), unpack2x16float(key_word(start, word + 1u)));
    } else if KEY_TYPE == Q8_0 {
        return unpack4x8snorm(first) * bitcast<f32>(key_word(start, KEY_SCALES_AT + four / 8u));
    } else if KEY_TYPE == Q4_0 {
        return four_of_nibbles(first, key_word(start, KEY_SCALES_AT + four / 16u), four);
    }
    let others = vec3(key_word(start, word + 1u), key_word(start, word + 2u), key_word(start, word + 3u));
    return bitcast<vec4<f32>>(vec4(first, others));
}
