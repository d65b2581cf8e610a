// What all products share. A product is assembled from this file and three more:
// - a weight type, with `fn open_group(tile, row, group) -> Group` for 32 weights of a row, and
//   `fn unpack(Group, quad) -> vec4<f32>` for four of them;
// - a source of jobs, which says whose weights meet which input and output rows;
// - a body, matvec.wgsl or matmul.wgsl.
//
// Weights are tiled: word w of a block of row r is at 8w + r, so neighbouring threads read neighbouring words.

struct Shape {
    rows: u32, cols: u32, tile_words: u32,
    input_offset: u32, input_stride: u32,
    output_offset: u32, output_stride: u32,
    scale: f32, accumulate: u32,
}

@group(0) @binding(0) var<storage, read> weights: array<u32>;
@group(0) @binding(1) var<storage, read> input: array<vec4<f32>>;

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

fn input_start(row: u32) -> u32 {
    return (params.shape.input_offset + row * params.shape.input_stride) / 4u;
}

fn store(row: u32, column: u32, product: f32) {
    if column < params.shape.rows {
        let at = params.shape.output_offset + row * params.shape.output_stride + column;
        var value = params.shape.scale * product;
        if params.shape.accumulate != 0u { value += output[at]; }
        output[at] = value;
    }
}
