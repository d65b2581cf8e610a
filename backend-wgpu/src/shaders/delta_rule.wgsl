// The columns of a value head's matrix never mix, so a workgroup takes COLUMNS of them through all the tokens, in
// registers. Four neighbouring threads, the lanes, share a column, since one thread's registers would not hold it on
// every GPU. What the columns share goes through workgroup memory, a stretch of tokens at a time.
//
// With s for a column, a token does:
//
//     s      = kept × s                         with `kept` from fade_by_head.wgsl or fade_by_channel.wgsl
//     change = strength × (value − key·s)
//     result = query·s + change × query·key     which is query·s after the update
//     s      = s + change × key
//
// In this form both products are with the same column, so the lanes add up their parts only once for each token.

struct Params {
    qkv: Rows, write_gates: Rows, forget_gates: Rows, output: Rows,
    decay_offset: u32, state_offset: u32,
    tokens: u32, fresh: u32, epsilon: f32, least_log: f32,
}
var<immediate> params: Params;

@group(0) @binding(0) var<storage, read> qkv: array<f32>;
@group(0) @binding(1) var<storage, read> write_gates: array<f32>;
@group(0) @binding(2) var<storage, read> forget_gates: array<f32>;
@group(0) @binding(3) var<storage, read> decay: array<f32>;
@group(0) @binding(4) var<storage, read_write> state: array<f32>;
@group(0) @binding(5) var<storage, read_write> output: array<f32>;

const COLUMNS = 32u;
const THREADS = COLUMNS * LANES;
const QUADS = KEY_DIM / 4u;
// A lane has every fourth quad of its column. Those beyond the last are zeros, in the keys and queries too.
const OWN_QUADS = (QUADS + LANES - 1u) / LANES;
const PADDED_QUADS = OWN_QUADS * LANES;
// One quad more, so that neighbouring tokens fall in different banks.
const PITCH = PADDED_QUADS + 1u;
// As many tokens as keep workgroup memory within 16 KiB.
const STRETCH = min(64u, STAGED_QUADS / PITCH);

// Queries and keys are staged as they come, and their scales bring them to their lengths.
struct Step { query_scale: f32, key_scale: f32, query_dot_key: f32, strength: f32 }
var<workgroup> queries: array<vec4<f32>, STRETCH * PITCH>;
var<workgroup> keys: array<vec4<f32>, STRETCH * PITCH>;
var<workgroup> steps: array<Step, STRETCH>;

fn quad_of(token: u32, start: u32, quad: u32) -> vec4<f32> {
    if quad >= QUADS { return vec4(0.0); }
    let at = place_in(params.qkv, token, start + 4u * quad);
    return vec4(qkv[at], qkv[at + 1u], qkv[at + 2u], qkv[at + 3u]);
}

fn load_stretch(head: u32, first: u32, count: u32, thread: u32) {
    let key_head = select(head / (VALUE_HEADS / KEY_HEADS), head % KEY_HEADS, IN_TURNS);
    for (var i = thread; i < count * PADDED_QUADS; i += THREADS) {
        let t = i / PADDED_QUADS;
        let quad = i % PADDED_QUADS;
        queries[t * PITCH + quad] = quad_of(first + t, key_head * KEY_DIM, quad);
        keys[t * PITCH + quad] = quad_of(first + t, (KEY_HEADS + key_head) * KEY_DIM, quad);
    }
    stage_kept(head, first, count, thread);
    workgroupBarrier();
    if thread < count {
        var squares = vec2(0.0);
        var query_dot_key = 0.0;
        for (var i = thread * PITCH; i < thread * PITCH + QUADS; i++) {
            squares += vec2(dot(queries[i], queries[i]), dot(keys[i], keys[i]));
            query_dot_key += dot(queries[i], keys[i]);
        }
        let scales = inverseSqrt(squares + params.epsilon);
        let strength = sigmoid(write_gates[place_in(params.write_gates, first + thread, head)]);
        steps[thread] = Step(scales.x * inverseSqrt(f32(KEY_DIM)), scales.y, query_dot_key, strength);
    }
    workgroupBarrier();
}

// Where the four floats of a column's quad are in the state.
fn state_places(head: u32, column: u32, quad: u32) -> vec4<u32> {
    return params.state_offset + (head * KEY_DIM + 4u * quad + vec4(0u, 1u, 2u, 3u)) * VALUE_DIM + column;
}

fn run(id: vec3<u32>, thread: u32) {
    let head = id.y;
    let lane = thread % LANES;
    // Columns beyond the last repeat it, so that all threads take part in the sums. They store nothing.
    let is_real = id.x * COLUMNS + thread / LANES < VALUE_DIM;
    let column = min(id.x * COLUMNS + thread / LANES, VALUE_DIM - 1u);

    var own: array<vec4<f32>, OWN_QUADS>;
    for (var i = 0u; i < OWN_QUADS; i++) {
        let quad = LANES * i + lane;
        if quad < QUADS && params.fresh == 0u {
            let at = state_places(head, column, quad);
            own[i] = vec4(state[at.x], state[at.y], state[at.z], state[at.w]);
        }
    }

    for (var first = 0u; first < params.tokens; first += STRETCH) {
        let count = min(STRETCH, params.tokens - first);
        load_stretch(head, first, count, thread);
        for (var t = 0u; t < count; t++) {
            let value = qkv[place_in(params.qkv, first + t, 2u * KEY_HEADS * KEY_DIM + head * VALUE_DIM + column)];
            let now = steps[t];
            let staged = t * PITCH + lane;
            var by_key = vec4(0.0);
            var by_query = vec4(0.0);
            for (var i = 0u; i < OWN_QUADS; i++) {
                own[i] *= kept_of(t, LANES * i + lane);
                by_key += own[i] * keys[staged + LANES * i];
                by_query += own[i] * queries[staged + LANES * i];
            }
            let recalled = sum_of_lanes(vec2(dot(by_key, vec4(1.0)), dot(by_query, vec4(1.0))), thread, t);
            let change = now.key_scale * now.strength * (value - now.key_scale * recalled.x);
            for (var i = 0u; i < OWN_QUADS; i++) {
                own[i] += change * keys[staged + LANES * i];
            }
            if is_real && lane == 0u {
                let result = now.query_scale * (recalled.y + change * now.query_dot_key);
                output[place_in(params.output, first + t, head * VALUE_DIM + column)] = result;
            }
        }
        workgroupBarrier();
    }

    for (var i = 0u; i < OWN_QUADS; i++) {
        let quad = LANES * i + lane;
        if quad < QUADS && is_real {
            let at = state_places(head, column, quad);
            state[at.x] = own[i].x;
            state[at.y] = own[i].y;
            state[at.z] = own[i].z;
            state[at.w] = own[i].w;
        }
    }
}
