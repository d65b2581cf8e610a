// What all products share. A product is assembled from this file and four more:
// - a weight type, with `fn open_group(tile, row, group) -> Group` for 32 weights of a row, and for four of them
//   `fn unpack(Group, quad)` if it is a float type, or else `fn quants(Group, quad)`;
// - a source of jobs, which says whose weights meet which input and output rows;
// - an arithmetic, in_floats.wgsl or in_integers.wgsl;
// - a body, for one token or for a batch.
//
// Weights are tiled: word w of a block of row r is at 8w + r, so neighbouring threads read neighbouring words.
// Binding 2 holds the codebooks, for the weight types that have one.

// Rows and columns are one head's. The heads of a block-diagonal matrix lie along the dispatch's z.
struct Shape {
    rows: u32, cols: u32, tile_words: u32,
    input_offset: u32, input_stride: u32, head_stride: u32,
    output_offset: u32, output_stride: u32,
    scale: f32, accumulate: u32,
}

@group(0) @binding(0) var<storage, read> weights: array<u32>;
@group(0) @binding(1) var<storage, read> input: array<vec4<u32>>;

const BATCH = 32u;
const NO_WEIGHTS = 0xffffffffu;

fn bytes_of(word: u32) -> vec4<f32> {
    return vec4<f32>((vec4(word) >> vec4(0u, 8u, 16u, 24u)) & vec4(255u));
}

// One of the eight halves that start at a word.
fn half_at(word: u32, row: u32) -> f32 {
    let pair = unpack2x16float(weights[word + row / 2u]);
    return select(pair.x, pair.y, row % 2u == 1u);
}

// A row of floats may end within a group.
fn has_quad(group: u32, quad: u32) -> bool {
    return WHOLE_GROUPS || 32u * group + 4u * quad < params.shape.cols;
}

fn tile_start(matrix: u32, head: u32, tile: u32) -> u32 {
    return matrix + (head * (params.shape.rows / 8u) + tile) * params.shape.tile_words;
}

fn input_start(head: u32, row: u32) -> u32 {
    return (params.shape.input_offset + row * params.shape.input_stride + head * params.shape.head_stride) / 4u;
}

fn store(matrix: u32, head: u32, row: u32, column: u32, product: f32) {
    if column < params.shape.rows {
        let at = params.shape.output_offset + row * params.shape.output_stride + head * params.shape.rows + column;
        var value = params.shape.scale * with_factor_and_bias(product, matrix, column);
        if params.shape.accumulate != 0u { value += output[at]; }
        output[at] = value;
    }
}

// A thread's share of a batch: four tokens, by four rows that lie 16 apart.
fn store_patch(matrix: u32, id: vec3<u32>, own_rows: u32, own_tokens: u32, sums: mat4x4<f32>) {
    for (var t = 0u; t < 4u && own_tokens + t < batch_size(id.y); t++) {
        let output_row = batch_row(id.y, own_tokens + t);
        for (var r = 0u; r < 4u; r++) {
            store(matrix, id.z, output_row, 64u * id.x + own_rows + 16u * r, sums[t][r]);
        }
    }
}
