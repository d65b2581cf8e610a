// One workgroup takes 4 × QUADS query rows (tokens × heads) of one KV head through one split of the places, a block at
// a time, with a running softmax. Each lane of a vec4 is one query row. A thread has the scores of one place of the
// block, from `score_block`, and then mixes its own dimensions of all the block's values. Splits count from the block
// in which the workgroup's first token's window opens.

const QUERY_ROWS = 4u * QUADS;
const OWN_DIMS = (VALUE_DIM + BLOCK - 1u) / BLOCK;

var<workgroup> queries: array<vec4<f32>, DIM * QUADS>;
var<workgroup> scores: array<vec4<f32>, BLOCK * QUADS>;
var<workgroup> maxima: array<vec4<f32>, 8u * QUADS>;

// Rows beyond the last repeat it, and are not stored.
fn rows_of(workgroup_index: u32, quad: u32) -> vec4<u32> {
    let rows = rows_of_workgroup(workgroup_index);
    return min(rows.first + 4u * quad + vec4(0u, 1u, 2u, 3u), vec4(rows.end - 1u));
}

fn each_last_seen(rows: vec4<u32>) -> vec4<u32> {
    return vec4(last_seen(rows.x), last_seen(rows.y), last_seen(rows.z), last_seen(rows.w));
}

fn first_seen(last: vec4<u32>) -> vec4<u32> {
    return max(last + 1u, vec4(params.window)) - params.window;
}

// A column for each of four dimensions of a quad's queries.
fn four_of_queries(quad: u32, four: u32) -> mat4x4<f32> {
    let at = 4u * four * QUADS + quad;
    return mat4x4(queries[at], queries[at + QUADS], queries[at + 2u * QUADS], queries[at + 3u * QUADS]);
}

@compute @workgroup_size(BLOCK)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let split = params.first_split + id.z;
    for (var i = thread; i < DIM * QUADS; i += BLOCK) {
        let rows = rows_of(id.x, i % QUADS);
        let dimension = i / QUADS;
        let query = vec4(
            query_at(id.y, rows.x, dimension), query_at(id.y, rows.y, dimension),
            query_at(id.y, rows.z, dimension), query_at(id.y, rows.w, dimension),
        );
        queries[i] = params.scale * query;
    }
    workgroupBarrier();

    var largest: array<vec4<f32>, QUADS>;
    var total: array<vec4<f32>, QUADS>;
    var sums: array<array<vec4<f32>, OWN_DIMS>, QUADS>;
    for (var q = 0u; q < QUADS; q++) {
        largest[q] = vec4(LOWEST);
        // A sink is a score that the first split has met already, and whose value is zero.
        if params.has_sinks != 0u && split == 0u {
            let at = params.sinks_offset + id.y * GROUP + rows_of(id.x, q) % GROUP;
            largest[q] = max(vec4(sinks[at.x], sinks[at.y], sinks[at.z], sinks[at.w]), largest[q]);
            total[q] = vec4(1.0);
        }
    }

    let own_rows = rows_of_workgroup(id.x);
    let seen = last_seen(rows_of(id.x, QUADS - 1u).w) + 1u;
    let earliest = first_seen(vec4(last_seen(own_rows.first))).x;
    let start = (earliest / BLOCK + split * params.blocks_per_split) * BLOCK;
    let end = min(seen, start + params.blocks_per_split * BLOCK);
    for (var first = start; first < end; first += BLOCK) {
        var own = score_block(id.y, own_rows.first, first, thread);
        for (var q = 0u; q < QUADS; q++) {
            let last = each_last_seen(rows_of(id.x, q));
            let visible = (vec4(first + thread) >= first_seen(last)) & (vec4(first + thread) <= last);
            own[q] = select(vec4(2.0 * LOWEST), own[q], visible);
            scores[q * BLOCK + thread] = own[q];
        }
        workgroupBarrier();
        if thread < 8u * QUADS {
            var most = vec4(LOWEST);
            for (var i = 0u; i < 8u; i++) { most = max(most, scores[thread / 8u * BLOCK + 8u * i + thread % 8u]); }
            maxima[thread] = most;
        }
        workgroupBarrier();
        for (var q = 0u; q < QUADS; q++) {
            var most = largest[q];
            for (var i = 0u; i < 8u; i++) { most = max(most, maxima[8u * q + i]); }
            let correction = exp(largest[q] - most);
            largest[q] = most;
            total[q] *= correction;
            for (var d = 0u; d < OWN_DIMS; d++) { sums[q][d] *= correction; }
            scores[q * BLOCK + thread] = exp(own[q] - most);
        }
        workgroupBarrier();
        for (var place = max(first, earliest); place < min(end, first + BLOCK); place++) {
            let stored = value_start(params.rope.capacity_blocks, id.y, slot_of(own_rows.first, first, place - first));
            var value: array<f32, OWN_DIMS>;
            for (var d = 0u; d < OWN_DIMS; d++) {
                value[d] = value_at(stored, min(d * BLOCK + thread, VALUE_DIM - 1u));
            }
            for (var q = 0u; q < QUADS; q++) {
                let weight = scores[q * BLOCK + place - first];
                total[q] += weight;
                for (var d = 0u; d < OWN_DIMS; d++) { sums[q][d] += value[d] * weight; }
            }
        }
        workgroupBarrier();
    }

    for (var q = 0u; q < QUADS; q++) {
        for (var lane = 0u; lane < 4u; lane++) {
            let row = own_rows.first + 4u * q + lane;
            if row >= own_rows.end { continue; }
            let token = row / GROUP;
            let head = id.y * GROUP + row % GROUP;
            let whole = params.output_offset + token * params.output_stride + head * VALUE_DIM;
            let part = ((token * HEADS + head) * params.splits + split) * PARTIAL;
            for (var d = 0u; d < OWN_DIMS; d++) {
                let dimension = d * BLOCK + thread;
                if dimension >= VALUE_DIM { continue; }
                if params.splits == 1u {
                    output[whole + dimension] = sums[q][d][lane] / total[q][lane];
                } else {
                    partials[part + dimension] = sums[q][d][lane];
                }
            }
            if params.splits > 1u && thread == 0u {
                partials[part + VALUE_DIM] = largest[q][lane];
                partials[part + VALUE_DIM + 1u] = total[q][lane];
            }
        }
    }
}
