// Every token meets the same matrix.

struct Params { shape: Shape, tokens: u32 }
var<immediate> params: Params;

@group(0) @binding(3) var<storage, read_write> output: array<f32>;

fn weights_of(row: u32) -> u32 { return 0u; }
fn input_of(row: u32) -> u32 { return row; }
fn with_factor_and_bias(product: f32, matrix: u32, column: u32) -> f32 { return product; }

fn batch_weights(batch: u32) -> u32 { return 0u; }
fn batch_size(batch: u32) -> u32 { return min(BATCH, params.tokens - batch * BATCH); }
fn batch_row(batch: u32, member: u32) -> u32 { return batch * BATCH + member; }
