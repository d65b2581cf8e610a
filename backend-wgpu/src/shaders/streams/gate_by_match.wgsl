// One workgroup for each stream of each row matches its query with its key, and then gates the value.

struct Params {
    queries: Rows, keys: Rows, value: Rows, output: Rows,
    width: u32, stream_width: u32, least_match: f32,
}
var<immediate> params: Params;

@group(0) @binding(0) var<storage, read> queries: array<f32>;
@group(0) @binding(1) var<storage, read> keys: array<f32>;
@group(0) @binding(2) var<storage, read> values: array<f32>;
@group(0) @binding(3) var<storage, read_write> output: array<f32>;
const ROUNDED_BINDING = 4u;

// The stream's first column, and its gate.
var<private> stream_start: u32;
var<private> gate: f32;

fn produce(row: u32, column: u32) -> f32 {
    let value = gate * values[place_in(params.value, row, column - stream_start)];
    output[place_in(params.output, row, column)] = value;
    return value;
}

fn run(id: vec3<u32>, thread: u32) {
    stream_start = id.x * params.stream_width;
    let end = stream_start + params.stream_width;
    var products = 0.0;
    for (var column = stream_start + thread; column < end; column += THREADS) {
        products += queries[place_in(params.queries, id.y, column)] * keys[place_in(params.keys, id.y, column)];
    }
    let matched = sum_of_all(products, thread) * inverseSqrt(f32(params.stream_width));
    gate = sigmoid(sign(matched) * sqrt(max(abs(matched), params.least_match)));
    produce_columns(id.y, stream_start, end, thread);
}
