// Normalises a block's result, and adds it to the residual.

struct Params {
    // The next block's.
    norm: Norm,
    handover: Handover,
    width: u32,
    result_weight_offset: u32,
    result_epsilon: f32,
    scale: f32,
}
var<immediate> params: Params;

@group(0) @binding(2) var<storage, read> result_weight: array<f32>;
const FIRST_WRITTEN = 3u;

fn run(id: vec3<u32>, thread: u32) {
    let row = id.y;
    var squares = 0.0;
    for (var column = thread; column < params.width; column += THREADS) {
        let value = block_result(row, column);
        squares += value * value;
    }
    let gain = inverseSqrt(sum_of_all(squares, thread) / f32(params.width) + params.result_epsilon);

    for (var column = thread; column < params.width; column += THREADS) {
        let term = block_result(row, column) * gain * result_weight[params.result_weight_offset + column];
        let at = place_in(params.handover.residual, row, column);
        residual[at] = params.scale * (residual[at] + term);
        clear_addend(row, column);
    }
    normalise_for_next_block(row, thread);
}
