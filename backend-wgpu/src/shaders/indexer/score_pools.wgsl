// One workgroup scores 64 pools for 32 query rows (tokens × heads), 32 dimensions at a time, as matmul_floats.wgsl
// multiplies. Its threads form 8 teams. A team has one quad of one token's heads, and each of its threads keeps those
// 4 heads × 4 pools in registers. A token with more than 32 heads takes several rounds.

struct Params {
    turn: Turn,
    queries: Rows,
    rotation: Rows,
    // How many pairs of a query's dimensions are rotated.
    pairs: u32,
    head_weights: Rows,
    has_head_weights: u32,
    keys: Rows,
    // The first of the pools that this dispatch takes.
    first_pool: u32,
}
var<immediate> params: Params;

@group(0) @binding(0) var<storage, read> queries: array<f32>;
@group(0) @binding(1) var<storage, read> rotation: array<f32>;
@group(0) @binding(2) var<storage, read> head_weights: array<f32>;
@group(0) @binding(3) var<storage, read> keys: array<vec4<f32>>;
@group(0) @binding(4) var<storage, read_write> ranks: array<u32>;

const THREADS = 128u;
const POOLS = 64u;
const TEAM = POOLS / 4u;
const TEAMS = THREADS / TEAM;
// The workgroup takes TOKENS tokens.
const TEAMS_PER_TOKEN = TEAMS / TOKENS;
// Nine quads for eight, so that neighbouring rows fall in different banks.
const PITCH = 9u;

var<workgroup> staged_keys: array<vec4<f32>, POOLS * PITCH>;
var<workgroup> staged_queries: array<vec4<f32>, 4u * TEAMS * PITCH>;
var<workgroup> by_team: array<vec4<f32>, THREADS>;

// A team's token, and the first of its four heads.
struct Task { token: u32, head: u32 }

fn task_of(id: vec3<u32>, team: u32, first_head: u32) -> Task {
    return Task(id.y * TOKENS + team / TEAMS_PER_TOKEN, first_head + team % TEAMS_PER_TOKEN * 4u);
}

fn query_at(token: u32, head: u32, dimension: u32) -> f32 {
    let at = place_in(params.queries, token, head * DIM + dimension);
    let pairs = params.pairs;
    if dimension >= 2u * pairs { return queries[at]; }
    let is_second = dimension >= pairs;
    let cosine = place_in(params.rotation, token, select(dimension, dimension - pairs, is_second));
    let partner = queries[select(at + pairs, at - pairs, is_second)];
    return queries[at] * rotation[cosine] + select(-partner, partner, is_second) * rotation[cosine + pairs];
}

// Each eight neighbouring threads read 32 dimensions of one key or query. What does not exist is staged as zeros.
fn stage(id: vec3<u32>, first_head: u32, first_dimension: u32, thread: u32) {
    let quad = thread % 8u;
    let dimension = first_dimension + 4u * quad;
    let candidates = candidates_of(params.turn.tokens - 1u);
    for (var row = thread / 8u; row < POOLS; row += THREADS / 8u) {
        let pool = params.first_pool + id.x * POOLS + row;
        var key = vec4(0.0);
        if pool < candidates && dimension < DIM { key = keys[place_in(params.keys, pool, dimension) / 4u]; }
        staged_keys[row * PITCH + quad] = key;
    }
    for (var row = thread / 8u; row < 4u * TEAMS; row += THREADS / 8u) {
        let task = task_of(id, row / 4u, first_head);
        let head = task.head + row % 4u;
        var query = vec4(0.0);
        if task.token < params.turn.tokens && head < HEADS && dimension < DIM {
            query = vec4(
                query_at(task.token, head, dimension), query_at(task.token, head, dimension + 1u),
                query_at(task.token, head, dimension + 2u), query_at(task.token, head, dimension + 3u),
            );
        }
        staged_queries[row * PITCH + quad] = query;
    }
}

// A column for each of the team's heads, and in it the thread's pools, which lie TEAM apart.
fn staged_products(thread: u32) -> mat4x4<f32> {
    const GAP = TEAM * PITCH;
    var sums = mat4x4<f32>();
    for (var quad = 0u; quad < 8u; quad++) {
        let k = thread % TEAM * PITCH + quad;
        let q = thread / TEAM * 4u * PITCH + quad;
        let four_keys = mat4x4(
            staged_keys[k], staged_keys[k + GAP],
            staged_keys[k + 2u * GAP], staged_keys[k + 3u * GAP],
        );
        let four_queries = mat4x4(
            staged_queries[q], staged_queries[q + PITCH],
            staged_queries[q + 2u * PITCH], staged_queries[q + 3u * PITCH],
        );
        sums += transpose(four_keys) * four_queries;
    }
    return sums;
}

fn weighted(matches: vec4<f32>, token: u32, head: u32) -> vec4<f32> {
    if token >= params.turn.tokens || head >= HEADS { return vec4(0.0); }
    let positive = max(matches, vec4(0.0));
    if params.has_head_weights == 0u { return positive; }
    return head_weights[place_in(params.head_weights, token, head)] * positive;
}

// Every float has a rank, even a NaN, and both zeros have the same.
fn rank_of(score: f32) -> u32 {
    const SIGN = 0x80000000u;
    let bits = bitcast<u32>(score);
    return select(SIGN + bits, SIGN - (bits - SIGN), bits >= SIGN);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let team = thread / TEAM;
    var scores = vec4(0.0);
    for (var first_head = 0u; first_head < HEADS; first_head += 4u * TEAMS_PER_TOKEN) {
        let task = task_of(id, team, first_head);
        var matches = mat4x4<f32>(vec4(0.0), vec4(0.0), vec4(0.0), vec4(0.0));
        for (var first_dimension = 0u; first_dimension < DIM; first_dimension += 32u) {
            stage(id, first_head, first_dimension, thread);
            workgroupBarrier();
            if task.token < params.turn.tokens { matches += staged_products(thread); }
            workgroupBarrier();
        }
        for (var i = 0u; i < 4u; i++) { scores += weighted(matches[i], task.token, task.head + i); }
    }
    by_team[thread] = scores;
    workgroupBarrier();

    let token = task_of(id, team, 0u).token;
    if team % TEAMS_PER_TOKEN != 0u || token >= params.turn.tokens { return; }
    for (var other = 1u; other < TEAMS_PER_TOKEN; other++) { scores += by_team[thread + other * TEAM]; }
    for (var i = 0u; i < 4u; i++) {
        let pool = params.first_pool + id.x * POOLS + i * TEAM + thread % TEAM;
        if pool < candidates_of(token) { ranks[token * params.turn.stride + pool] = rank_of(scores[i]); }
    }
}
