// One workgroup makes the key of one pool that the tokens complete, with a thread for each dimension. Either
// pool_by_mean.wgsl or pool_by_gates.wgsl gives `key_of`, and says how many floats an input has.
//
// Only the first pool can have inputs in the state, so the first workgroup also keeps those of the unfinished pool.
// A thread overwrites only the columns that it has read itself.

struct Params {
    input: Rows,
    // A row of cosines and sines for each token, or a row of biases for each token of a pool.
    table: Rows,
    keys: Rows,
    norm_offset: u32, state_offset: u32,
    // How many pairs of a key's dimensions are rotated.
    pairs: u32,
    pool: u32, position: u32, tokens: u32, epsilon: f32,
}
var<immediate> params: Params;

@group(0) @binding(0) var<storage, read> input: array<f32>;
@group(0) @binding(1) var<storage, read> norm: array<f32>;
@group(0) @binding(2) var<storage, read> table: array<f32>;
@group(0) @binding(3) var<storage, read_write> state: array<f32>;
@group(0) @binding(4) var<storage, read_write> keys: array<f32>;

fn state_place(position: u32, column: u32) -> u32 {
    return params.state_offset + position % params.pool * INPUT_FLOATS + column;
}

// The input's `part`th run of DIM floats. Threads beyond the last dimension get zeros.
fn input_at(position: u32, part: u32, thread: u32) -> f32 {
    if thread >= DIM { return 0.0; }
    let column = part * DIM + thread;
    if position < params.position { return state[state_place(position, column)]; }
    return input[place_in(params.input, position - params.position, column)];
}

// All threads must call it.
fn mean_of_dimensions(value: f32, thread: u32) -> f32 {
    return another_sum_of_all(select(0.0, value, thread < DIM), thread) / f32(DIM);
}

fn run(id: vec3<u32>, thread: u32) {
    let end = params.position + params.tokens;
    let pool = params.position / params.pool + id.x;
    if pool < end / params.pool {
        let key = key_of(pool * params.pool, thread);
        if thread < DIM { keys[place_in(params.keys, pool, thread)] = key; }
    }
    if id.x == 0u && thread < DIM {
        for (var position = max(params.position, end - end % params.pool); position < end; position++) {
            for (var part = 0u; part < INPUT_FLOATS / DIM; part++) {
                state[state_place(position, part * DIM + thread)] = input_at(position, part, thread);
            }
        }
    }
}
