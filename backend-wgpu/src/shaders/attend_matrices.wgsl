// Attention on cooperative matrices, after FlashAttention-2. One workgroup takes 64 query rows (tokens × heads) of one
// KV head through one split of the places, 32 at a step:
//
// 1. The step's keys go to workgroup memory as halves.
// 2. Subgroups multiply them by the queries, which stay in registers, and store the scores.
// 3. A team of threads for each row turns its scores into weights. The values take the keys' place.
// 4. Subgroups add weights × values to the sums, which stay in registers too.
//
// The rows are cut into strips, each a matrix high. Where there are fewer strips than workers, several workers share
// one, and each takes its own part of every 32 columns.
//
// A weight is exp(score − reference), with a reference for each row. A running softmax keeps the reference at the
// largest score so far, and scales the row's sums whenever that grows. Here the sums can be scaled only by a trip
// through workgroup memory, so the reference moves only when a weight would otherwise come near the largest half.
//
// Neither registers nor workgroup memory hold a head wider than 256, so that is cut into two *slabs*. The workgroup
// then takes 32 query rows, and has each twice: its first 32 rows have the first slab, and the others the second. Keys
// and values are staged a slab at a time, and a query row's score is the sum of its two.

@group(0) @binding(3) var<storage, read> values: array<u32>;

const ROWS = 64u;
const SLABS = 1u + u32(DIM > 256u);
const SLAB = DIM / SLABS;
const QUERY_ROWS = ROWS / SLABS;
const STEP = 32u;
const STRIPS = ROWS / SIDE;
const PARTS = WORKERS / STRIPS;
// A worker's matrices in every 32 columns.
const OWN_TILES = STEP / SIDE / PARTS;
// The sums pass through `floats` 32 columns at a time.
const ROUNDS = SLAB / STEP;
const TEAM = THREADS / ROWS;
const OWN_SCORES = STEP / TEAM;

// `halves` has a step's keys or values, and then its weights. `floats` has its scores. Rows are 16 bytes longer than
// they need be, so that neighbours fall in different banks.
const KV_PITCH = SLAB + 8u;
const WEIGHTS_AT = STEP * KV_PITCH;
const WEIGHT_PITCH = STEP + 8u;
const SCORE_PITCH = STEP + 4u;
const HALVES = WEIGHTS_AT + ROWS * WEIGHT_PITCH;
const FLOATS = ROWS * SCORE_PITCH;

// A new reference lies this far below the largest score, which keeps small weights clear of the subnormal halves.
const LIFT = 4.0;
// How far a score may exceed the reference. exp(10) is a third of the largest half.
const HEADROOM = 10.0;

// The end of the latest step in which some row's reference moved.
var<workgroup> moved_before: atomic<u32>;

// A worker's share of the rows and columns. `first_column` is within each 32.
struct Share { is_worker: bool, first_row: u32, first_column: u32 }

// One row's running softmax, which every thread of its team has a copy of. Each totals only its own weights.
struct Softmax { reference: f32, total: f32 }

var<private> queries: array<Left, SLAB / SIDE>;
var<private> sums: array<Sums, ROUNDS * OWN_TILES>;

// Rows beyond the last repeat it, and are not stored.
fn row_of(id: vec3<u32>, row: u32) -> u32 {
    let rows = rows_of_workgroup(id.x);
    return min(rows.first + row % QUERY_ROWS, rows.end - 1u);
}

fn first_seen(last: u32) -> u32 {
    return max(last + 1u, params.window) - params.window;
}

fn works_on(share: Share, slab: u32) -> bool {
    return share.is_worker && share.first_row / QUERY_ROWS == slab;
}

// Where one of a worker's matrices lies in `floats`.
fn tile_at(share: Share, tile: u32) -> u32 {
    return share.first_row * SCORE_PITCH + share.first_column + tile * SIDE;
}

// The queries reach the registers through the keys' memory, 32 rows at a time.
fn load_queries(id: vec3<u32>, thread: u32, share: Share) {
    for (var first = 0u; first < ROWS; first += STEP) {
        for (var i = thread; i < STEP * SLAB / 4u; i += THREADS) {
            let place = i / (SLAB / 4u);
            let row = row_of(id, first + place);
            let column = i % (SLAB / 4u) * 4u;
            let dimension = first / QUERY_ROWS * SLAB + column;
            let query = vec4(
                query_at(id.y, row, dimension), query_at(id.y, row, dimension + 1u),
                query_at(id.y, row, dimension + 2u), query_at(id.y, row, dimension + 3u),
            );
            put_four(place * KV_PITCH + column, vec4<f16>(params.scale * query));
        }
        workgroupBarrier();
        if share.is_worker && share.first_row / STEP * STEP == first {
            for (var k = 0u; k < SLAB / SIDE; k++) {
                queries[k] = load_left(share.first_row % STEP * KV_PITCH + k * SIDE, KV_PITCH);
            }
        }
        workgroupBarrier();
    }
}

// Neighbouring threads read neighbouring words, whichever way the keys lie.
fn stage_keys(id: vec3<u32>, slab: u32, first: u32, thread: u32) {
    for (var i = thread; i < STEP * SLAB / 4u; i += THREADS) {
        let place = select(thread % STEP, i / (SLAB / 4u), WHOLE_KEYS);
        let four = select(i / STEP, i % (SLAB / 4u), WHOLE_KEYS);
        let start = key_start(params.rope.capacity_blocks, id.y, slot_of(row_of(id, 0u), first, place));
        put_four(place * KV_PITCH + 4u * four, vec4<f16>(four_of_key(start, slab * SLAB / 4u + four)));
    }
}

fn four_of_value(start: u32, four: u32) -> vec4<f32> {
    let scales = start + VALUE_SCALES_AT;
    if VALUE_TYPE == Q8_0 {
        return unpack4x8snorm(values[start + four]) * bitcast<f32>(values[scales + four / 8u]);
    } else if VALUE_TYPE == Q4_0 {
        return four_of_nibbles(values[start + four / 2u], values[scales + four / 16u], four);
    }
    return vec4(unpack2x16float(values[start + 2u * four]), unpack2x16float(values[start + 2u * four + 1u]));
}

// Outside `earliest..end` the cache may hold anything, and a weight of zero would not cancel an infinity.
fn stage_values(id: vec3<u32>, slab: u32, first: u32, earliest: u32, end: u32, thread: u32) {
    for (var i = thread; i < STEP * SLAB / 4u; i += THREADS) {
        let place = i / (SLAB / 4u);
        let four = i % (SLAB / 4u);
        var value = vec4(0.0);
        if first + place >= earliest && first + place < end {
            let start = value_start(params.rope.capacity_blocks, id.y, slot_of(row_of(id, 0u), first, place));
            value = four_of_value(start, slab * SLAB / 4u + four);
        }
        put_four(place * KV_PITCH + 4u * four, vec4<f16>(value));
    }
}

fn score(share: Share, zeros: Sums) {
    for (var tile = 0u; tile < OWN_TILES; tile++) {
        let keys_at = (share.first_column + tile * SIDE) * KV_PITCH;
        var scores = zeros;
        for (var k = 0u; k < SLAB / SIDE; k++) {
            scores = multiply_add(queries[k], load_right_by_columns(keys_at + k * SIDE, KV_PITCH), scores);
        }
        store_sums(scores, tile_at(share, tile), SCORE_PITCH);
    }
}

fn four_floats(at: u32) -> vec4<f32> {
    return vec4(floats[at], floats[at + 1u], floats[at + 2u], floats[at + 3u]);
}

// Four scores of a row that sees places up to `last`. Those that it does not see are far below any reference.
fn visible_scores(row: u32, last: u32, first: u32, column: u32) -> vec4<f32> {
    let at = row % QUERY_ROWS * SCORE_PITCH + column;
    var scores = four_floats(at);
    if SLABS > 1u { scores += four_floats(at + QUERY_ROWS * SCORE_PITCH); }
    let scored = vec4(first + column) + vec4(0u, 1u, 2u, 3u);
    return select(vec4(2.0 * LOWEST), scores, (scored >= vec4(first_seen(last))) & (scored <= vec4(last)));
}

// Stores the thread's share of its row's weights, and returns the softmax with them in it.
fn weigh(before: Softmax, last: u32, first: u32, thread: u32) -> Softmax {
    let row = thread / TEAM;
    var most = vec4(LOWEST);
    for (var column = 0u; column < STEP; column += 4u) {
        most = max(most, visible_scores(row, last, first, column));
    }
    let largest = max(max(most.x, most.y), max(most.z, most.w));

    var after = before;
    if largest - before.reference > HEADROOM {
        after.reference = largest - LIFT;
        after.total *= exp(before.reference - after.reference);
        atomicStore(&moved_before, first + STEP);
    }
    for (var i = 0u; i < OWN_SCORES; i += 4u) {
        let column = thread % TEAM * OWN_SCORES + i;
        // The total is of the weights as rounded, so that they still add up to one. A driver may skip a mere
        // conversion to halves and back.
        let weights = quantizeToF16(exp(visible_scores(row, last, first, column) - after.reference));
        put_four(WEIGHTS_AT + row * WEIGHT_PITCH + column, vec4<f16>(weights));
        after.total += dot(weights, vec4(1.0));
    }
    return after;
}

fn mix_values(share: Share) {
    for (var k = 0u; k < STEP; k += SIDE) {
        let weights = load_left(WEIGHTS_AT + share.first_row * WEIGHT_PITCH + k, WEIGHT_PITCH);
        for (var i = 0u; i < ROUNDS * OWN_TILES; i++) {
            let column = i / OWN_TILES * STEP + share.first_column + i % OWN_TILES * SIDE;
            sums[i] = multiply_add(weights, load_right_by_rows(k * KV_PITCH + column, KV_PITCH), sums[i]);
        }
    }
}

// Puts the next 32 columns of every row's sums in `floats`. All threads must call it.
//
// They are taken from the front of `sums`, and the rest move up. A driver need not unroll a loop that has barriers, and
// an index that depended on the round would then move all the sums from registers to memory.
fn take_sums(share: Share) {
    workgroupBarrier();
    if share.is_worker {
        for (var tile = 0u; tile < OWN_TILES; tile++) {
            store_sums(sums[tile], tile_at(share, tile), SCORE_PITCH);
        }
        for (var i = OWN_TILES; i < ROUNDS * OWN_TILES; i++) { sums[i - OWN_TILES] = sums[i]; }
    }
    workgroupBarrier();
}

// Multiplies each row's sums by its team's factor. They rejoin `sums` at the back, and so end where they began.
// All threads must call it.
fn scale_sums(factor: f32, thread: u32, share: Share) {
    for (var round = 0u; round < ROUNDS; round++) {
        take_sums(share);
        for (var column = thread % TEAM; column < STEP; column += TEAM) {
            floats[thread / TEAM * SCORE_PITCH + column] *= factor;
        }
        workgroupBarrier();
        if share.is_worker {
            for (var tile = 0u; tile < OWN_TILES; tile++) {
                sums[(ROUNDS - 1u) * OWN_TILES + tile] = load_sums(tile_at(share, tile), SCORE_PITCH);
            }
        }
    }
}

// Writes the output, or this split's partials. All threads must call it.
fn finish(id: vec3<u32>, thread: u32, share: Share, softmax: Softmax) {
    floats[thread] = softmax.total;
    workgroupBarrier();
    var total = 0.0;
    for (var member = 0u; member < TEAM; member++) { total += floats[thread / TEAM * TEAM + member]; }

    let rows = rows_of_workgroup(id.x);
    let row = rows.first + thread / TEAM % QUERY_ROWS;
    let slab = thread / TEAM / QUERY_ROWS;
    let is_stored = row < rows.end;
    let head = id.y * GROUP + row % GROUP;
    let whole = params.output_offset + row / GROUP * params.output_stride + head * DIM;
    let part = ((row / GROUP * HEADS + head) * params.splits + params.first_split + id.z) * PARTIAL;
    for (var round = 0u; round < ROUNDS; round++) {
        take_sums(share);
        for (var column = thread % TEAM; column < STEP && is_stored; column += TEAM) {
            let sum = floats[thread / TEAM * SCORE_PITCH + column];
            if params.splits == 1u {
                output[whole + slab * SLAB + round * STEP + column] = sum / total;
            } else {
                partials[part + slab * SLAB + round * STEP + column] = sum;
            }
        }
    }
    if is_stored && params.splits > 1u && slab == 0u && thread % TEAM == 0u {
        partials[part + DIM] = softmax.reference;
        partials[part + DIM + 1u] = total;
    }
}

fn run(id: vec3<u32>, thread: u32, subgroup: u32) {
    let share = Share(subgroup < WORKERS, subgroup / PARTS * SIDE, subgroup % PARTS * OWN_TILES * SIDE);
    let split = params.first_split + id.z;
    let row = row_of(id, thread / TEAM);
    if thread == 0u { atomicStore(&moved_before, 0u); }
    stage_zeros(thread);
    load_queries(id, thread, share);
    let zeros = load_zeros();
    for (var i = 0u; i < ROUNDS * OWN_TILES; i++) { sums[i] = zeros; }

    var softmax = Softmax(LOWEST, 0.0);
    // A sink is a score that the first split has met already, and whose value is zero.
    if params.has_sinks != 0u && split == 0u {
        let sink = sinks[params.sinks_offset + id.y * GROUP + row % GROUP];
        softmax = Softmax(max(sink, LOWEST), f32(thread % TEAM == 0u));
    }

    // Splits count from the block in which the first row's window opens.
    let earliest = first_seen(last_seen(row_of(id, 0u)));
    let seen = last_seen(row_of(id, ROWS - 1u)) + 1u;
    let split_start = (earliest / BLOCK + split * params.blocks_per_split) * BLOCK;
    let start = max(split_start, earliest / STEP * STEP);
    let end = min(seen, split_start + params.blocks_per_split * BLOCK);
    for (var first = start; first < end; first += STEP) {
        for (var slab = 0u; slab < SLABS; slab++) {
            stage_keys(id, slab, first, thread);
            workgroupBarrier();
            if works_on(share, slab) { score(share, zeros); }
            workgroupBarrier();
        }

        stage_values(id, 0u, first, earliest, end, thread);
        let old_reference = softmax.reference;
        softmax = weigh(softmax, last_seen(row), first, thread);
        workgroupBarrier();
        // In the first step there is nothing to scale yet.
        if first > start && atomicLoad(&moved_before) == first + STEP {
            scale_sums(exp(old_reference - softmax.reference), thread, share);
        }
        if works_on(share, 0u) { mix_values(share); }
        workgroupBarrier();
        if SLABS > 1u {
            stage_values(id, 1u, first, earliest, end, thread);
            workgroupBarrier();
            if works_on(share, 1u) { mix_values(share); }
            workgroupBarrier();
        }
    }
    finish(id, thread, share, softmax);
}
