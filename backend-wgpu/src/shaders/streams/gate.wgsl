// The mean of the streams, with a gate on every element.

struct Params { streams: Rows, gates: Rows, output: Rows, width: u32 }
var<immediate> params: Params;

@group(0) @binding(0) var<storage, read> streams: array<f32>;
@group(0) @binding(1) var<storage, read> gates: array<f32>;
@group(0) @binding(2) var<storage, read_write> output: array<f32>;
const ROUNDED_BINDING = 3u;

fn produce(row: u32, column: u32) -> f32 {
    var sum = 0.0;
    for (var stream = 0u; stream < STREAMS; stream++) {
        let own = stream * params.width + column;
        sum += sigmoid(gates[place_in(params.gates, row, own)]) * streams[place_in(params.streams, row, own)];
    }
    let mean = sum / f32(STREAMS);
    output[place_in(params.output, row, column)] = mean;
    return mean;
}
