// One thread keeps one column of one value head's matrix in registers, and takes it through all the tokens. What the
// columns share goes through workgroup memory, a stretch of tokens at a time.

struct Params {
    qkv_offset: u32, qkv_stride: u32,
    gates_offset: u32, gates_stride: u32,
    output_offset: u32, output_stride: u32,
    decay_offset: u32, state_offset: u32,
    tokens: u32, fresh: u32, epsilon: f32,
}
var<immediate> params: Params;

@group(0) @binding(0) var<storage, read> qkv: array<f32>;
@group(0) @binding(1) var<storage, read> gates: array<f32>;
@group(0) @binding(2) var<storage, read> decay: array<f32>;
@group(0) @binding(3) var<storage, read_write> state: array<f32>;
@group(0) @binding(4) var<storage, read_write> output: array<f32>;

const THREADS = 64u;
const QUADS = KEY_DIM / 4u;
// One quad more, so that neighbouring tokens fall in different banks.
const PITCH = QUADS + 1u;
const STRETCH = min(THREADS, 384u / PITCH);

struct Step { query_scale: f32, key_scale: f32, kept: f32, strength: f32 }
var<workgroup> queries: array<vec4<f32>, STRETCH * PITCH>;
var<workgroup> keys: array<vec4<f32>, STRETCH * PITCH>;
var<workgroup> steps: array<Step, STRETCH>;

fn qkv_at(token: u32, column: u32) -> u32 {
    return params.qkv_offset + token * params.qkv_stride + column;
}

fn four_at(at: u32) -> vec4<f32> {
    return vec4(qkv[at], qkv[at + 1u], qkv[at + 2u], qkv[at + 3u]);
}

// A head with a long memory has a tiny softplus, which `log(1 + x)` would round away.
fn softplus(x: f32) -> f32 {
    let e = exp(-abs(x));
    return max(x, 0.0) + select(log(1.0 + e), e * (1.0 - e * (0.5 - e * (1.0 / 3.0 - 0.25 * e))), e < 0.03);
}

fn load_stretch(head: u32, first: u32, count: u32, thread: u32) {
    let key_head = select(head / (VALUE_HEADS / KEY_HEADS), head % KEY_HEADS, IN_TURNS);
    for (var i = thread; i < count * QUADS; i += THREADS) {
        let at = qkv_at(first + i / QUADS, key_head * KEY_DIM + i % QUADS * 4u);
        queries[i / QUADS * PITCH + i % QUADS] = four_at(at);
        keys[i / QUADS * PITCH + i % QUADS] = four_at(at + KEY_HEADS * KEY_DIM);
    }
    workgroupBarrier();
    if thread < count {
        var squares = vec2(0.0);
        for (var i = thread * PITCH; i < thread * PITCH + QUADS; i++) {
            squares += vec2(dot(queries[i], queries[i]), dot(keys[i], keys[i]));
        }
        let scales = inverseSqrt(squares + params.epsilon);
        let gate = params.gates_offset + (first + thread) * params.gates_stride + head;
        let rate = params.decay_offset + head;
        let kept = exp(decay[rate] * softplus(gates[gate + VALUE_HEADS] + decay[rate + VALUE_HEADS]));
        steps[thread] = Step(scales.x * inverseSqrt(f32(KEY_DIM)), scales.y, kept, sigmoid(gates[gate]));
    }
    workgroupBarrier();
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let column = id.x * THREADS + thread;
    let has_column = column < VALUE_DIM;
    let top = params.state_offset + id.y * KEY_DIM * VALUE_DIM + column;
    let rows = vec4(0u, 1u, 2u, 3u) * VALUE_DIM;
    var own: array<vec4<f32>, QUADS>;
    if has_column && params.fresh == 0u {
        for (var quad = 0u; quad < QUADS; quad++) {
            let at = top + 4u * quad * VALUE_DIM + rows;
            own[quad] = vec4(state[at.x], state[at.y], state[at.z], state[at.w]);
        }
    }

    for (var first = 0u; first < params.tokens; first += STRETCH) {
        let count = min(STRETCH, params.tokens - first);
        load_stretch(id.y, first, count, thread);
        for (var t = 0u; t < count && has_column; t++) {
            let value = qkv[qkv_at(first + t, 2u * KEY_HEADS * KEY_DIM + id.y * VALUE_DIM + column)];
            let now = steps[t];
            var recalled = vec4(0.0);
            for (var quad = 0u; quad < QUADS; quad++) { recalled += own[quad] * keys[t * PITCH + quad]; }
            let change = now.key_scale * now.strength * (value - now.kept * now.key_scale * dot(recalled, vec4(1.0)));
            var sums = vec4(0.0);
            for (var quad = 0u; quad < QUADS; quad++) {
                own[quad] = now.kept * own[quad] + change * keys[t * PITCH + quad];
                sums += own[quad] * queries[t * PITCH + quad];
            }
            let at = params.output_offset + (first + t) * params.output_stride + id.y * VALUE_DIM + column;
            output[at] = now.query_scale * dot(sums, vec4(1.0));
        }
        workgroupBarrier();
    }

    if has_column {
        for (var quad = 0u; quad < QUADS; quad++) {
            let at = top + 4u * quad * VALUE_DIM + rows;
            state[at.x] = own[quad].x;
            state[at.y] = own[quad].y;
            state[at.z] = own[quad].z;
            state[at.w] = own[quad].w;
        }
    }
}
