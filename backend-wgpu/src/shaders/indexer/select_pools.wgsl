// One workgroup finds the highest ranks in a list, and writes their pools in the list's order. It is a radix select:
// four histograms find the least rank that is chosen, a byte at a time, and how many of that very rank there is room
// for. Those are the earliest.
//
// A long list would keep one workgroup busy while the rest of the GPU idled. So it is cut into *heats*, each with a
// workgroup of its own, whose winners are the list of a *final*. The dispatch's x counts heats, and its y tokens.

struct Params {
    turn: Turn,
    budget: u32,
    // One of the three rounds below.
    round: u32,
    // The pools in a heat.
    heat: u32,
    // Where a token's scratch memory has the ranks of the heats' winners, and their pools.
    winning_ranks_at: u32,
    winning_pools_at: u32,
    output: Rows,
}
var<immediate> params: Params;

const ONLY_ROUND = 0u;
const HEATS = 1u;
const FINAL = 2u;

@group(0) @binding(0) var<storage, read_write> scratch: array<u32>;
@group(0) @binding(1) var<storage, read_write> output: array<f32>;

// One for each value of a byte.
const THREADS = 256u;
const TEAM = 16u;

// Where a list's ranks start in the scratch buffer, and how many there are.
struct List { start: u32, count: u32 }
// Every rank above `rank` is chosen, and so are the first `ties` that equal it.
struct Threshold { rank: u32, ties: u32 }

// The highest byte comes first.
var<workgroup> histogram: array<atomic<u32>, THREADS>;
var<workgroup> found: Threshold;
var<workgroup> by_thread: array<vec2<u32>, THREADS>;
var<workgroup> by_team: array<vec2<u32>, THREADS / TEAM>;

fn list_of(id: vec3<u32>) -> List {
    let start = id.y * params.turn.stride;
    let candidates = candidates_of(id.y);
    if params.round == HEATS {
        let first = min(id.x * params.heat, candidates);
        return List(start + first, min(params.heat, candidates - first));
    } else if params.round == FINAL {
        let winners = candidates / params.heat * params.budget + min(candidates % params.heat, params.budget);
        return List(start + params.winning_ranks_at, winners);
    }
    return List(start, candidates);
}

// Four loads are under way at once. Beyond its end a list has zeros, which are below the rank of every float.
fn four_ranks(list: List, first: u32) -> vec4<u32> {
    let entries = first + vec4(0u, 1u, 2u, 3u);
    let at = list.start + min(entries, vec4(list.count - 1u));
    let ranks = vec4(scratch[at.x], scratch[at.y], scratch[at.z], scratch[at.w]);
    return select(vec4(0u), ranks, entries < vec4(list.count));
}

// The sum of the earlier threads' counts. All threads must call it, with a barrier between one call and the next.
fn sum_before(counts: vec2<u32>, thread: u32) -> vec2<u32> {
    by_thread[thread] = counts;
    workgroupBarrier();
    var sum = vec2(0u);
    for (var other = thread - thread % TEAM; other < thread; other++) { sum += by_thread[other]; }
    if thread % TEAM == TEAM - 1u { by_team[thread / TEAM] = sum + counts; }
    workgroupBarrier();
    for (var team = 0u; team < thread / TEAM; team++) { sum += by_team[team]; }
    return sum;
}

// All threads must call it.
fn find_threshold(list: List, thread: u32) -> Threshold {
    // Only the bytes that have been found count, and all ranks that start with them tie.
    var threshold = Threshold(0u, min(params.budget, list.count));
    var found_bits = 0u;
    for (var byte = 0u; byte < 4u; byte++) {
        let shift = 24u - 8u * byte;
        atomicStore(&histogram[thread], 0u);
        workgroupBarrier();
        for (var first = 4u * thread; first < list.count; first += 4u * THREADS) {
            let ranks = four_ranks(list, first);
            for (var i = 0u; i < 4u; i++) {
                if (ranks[i] & found_bits) == threshold.rank {
                    atomicAdd(&histogram[255u - ((ranks[i] >> shift) & 255u)], 1u);
                }
            }
        }
        workgroupBarrier();
        let own = atomicLoad(&histogram[thread]);
        let higher = sum_before(vec2(own, 0u), thread).x;
        if higher < threshold.ties && threshold.ties <= higher + own {
            found = Threshold(threshold.rank | ((255u - thread) << shift), threshold.ties - higher);
        }
        workgroupBarrier();
        threshold = found;
        found_bits |= 255u << shift;
    }
    return threshold;
}

// Writes a list's `entry` as the `nth` that is chosen.
fn write_choice(id: vec3<u32>, entry: u32, rank: u32, nth: u32) {
    let start = id.y * params.turn.stride;
    if params.round == HEATS {
        let winner = id.x * params.budget + nth;
        scratch[start + params.winning_ranks_at + winner] = rank;
        scratch[start + params.winning_pools_at + winner] = id.x * params.heat + entry;
    } else if params.round == FINAL {
        output[place_in(params.output, id.y, nth)] = f32(scratch[start + params.winning_pools_at + entry]);
    } else {
        output[place_in(params.output, id.y, nth)] = f32(entry);
    }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let list = list_of(id);
    // A turn's earlier tokens may have nothing in its last heat.
    if list.count == 0u { return; }
    let threshold = find_threshold(list, thread);

    // Each thread takes a run of the list. It counts the ranks above the threshold in x, and those at it in y.
    let run = (list.count + 4u * THREADS - 1u) / (4u * THREADS) * 4u;
    let end = min(list.count, (thread + 1u) * run);
    var own = vec2(0u);
    for (var first = thread * run; first < end; first += 4u) {
        let ranks = four_ranks(list, first);
        for (var i = 0u; i < 4u; i++) { own += vec2(u32(ranks[i] > threshold.rank), u32(ranks[i] == threshold.rank)); }
    }

    var before = sum_before(own, thread);
    for (var first = thread * run; first < end; first += 4u) {
        let ranks = four_ranks(list, first);
        for (var i = 0u; i < 4u; i++) {
            let is_above = ranks[i] > threshold.rank;
            let is_tied = ranks[i] == threshold.rank;
            if is_above || (is_tied && before.y < threshold.ties) {
                write_choice(id, first + i, ranks[i], before.x + min(before.y, threshold.ties));
            }
            before += vec2(u32(is_above), u32(is_tied));
        }
    }
}
