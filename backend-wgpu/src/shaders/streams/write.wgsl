// Adds a block's result to every stream, and may mix the streams first. A thread holds one column of each.

struct Params {
    // The next block's.
    norm: Norm,
    handover: Handover,
    width: u32,
    logits: Logits,
    // Sinkhorn's, or 0 if each stream keeps to itself.
    iterations: u32,
    mixing_epsilon: f32,
}
var<immediate> params: Params;

const FIRST_WRITTEN = 4u;

const PAIRS = STREAMS * STREAMS;
// Two matrices, as [giver][taker]. Sinkhorn's steps use them in turn, so that one barrier a step is enough. The first
// ends up as the mix.
var<workgroup> mixes: array<f32, 2u * PAIRS>;

// Publishes a thread's element in the matrix that starts at `matrix`. All threads must call it.
fn publish(element: f32, matrix: u32, thread: u32) {
    if thread < PAIRS { mixes[matrix + thread] = element; }
    workgroupBarrier();
}

fn divisor_of_line(first: u32, gap: u32) -> f32 {
    var sum = 0.0;
    for (var i = 0u; i < STREAMS; i++) { sum += mixes[first + i * gap]; }
    return sum + params.mixing_epsilon;
}

fn softmax_of_pair(row: u32, giver: u32, taker: u32) -> f32 {
    let first = STREAMS + giver * STREAMS;
    let own = logit_at(row, first + taker);
    var largest = own;
    for (var i = 0u; i < STREAMS; i++) { largest = max(largest, logit_at(row, first + i)); }
    var total = 0.0;
    for (var i = 0u; i < STREAMS; i++) { total += exp(logit_at(row, first + i) - largest); }
    return exp(own - largest) / total;
}

// Each of the first threads has one element. All threads must call it.
fn make_mix(row: u32, thread: u32) {
    let giver = thread / STREAMS % STREAMS;
    let taker = thread % STREAMS;
    var element = softmax_of_pair(row, giver, taker) + params.mixing_epsilon;
    for (var iteration = 0u; iteration < params.iterations; iteration++) {
        if iteration > 0u { element /= divisor_of_line(giver * STREAMS, 1u); }
        publish(element, PAIRS, thread);
        element /= divisor_of_line(PAIRS + taker, STREAMS);
        publish(element, 0u, thread);
    }
}

fn run(id: vec3<u32>, thread: u32) {
    let row = id.y;
    let stream_width = params.handover.stream_width;
    let is_mixed = params.iterations > 0u;
    if is_mixed { make_mix(row, thread); }
    var shares: array<f32, STREAMS>;
    for (var stream = 0u; stream < STREAMS; stream++) { shares[stream] = 2.0 * sigmoid(logit_at(row, stream)); }

    for (var column = thread; column < stream_width; column += THREADS) {
        let result = block_result(row, column);
        let first = place_in(params.handover.residual, row, column);
        var before: array<f32, STREAMS>;
        for (var stream = 0u; stream < STREAMS; stream++) { before[stream] = residual[first + stream * stream_width]; }
        for (var taker = 0u; taker < STREAMS; taker++) {
            var kept = before[taker];
            if is_mixed {
                kept = 0.0;
                for (var giver = 0u; giver < STREAMS; giver++) {
                    kept += mixes[giver * STREAMS + taker] * before[giver];
                }
            }
            residual[first + taker * stream_width] = kept + shares[taker] * result;
        }
        clear_addend(row, column);
    }
    normalise_for_next_block(row, thread);
}
