// For attend.wgsl, where each key lies in one piece. A thread that read a key by itself would share no memory
// transaction with its neighbours. So a team of neighbours takes as many places as it has members, and reads each key
// side by side. The members then add up their parts in `scores`, one after another.

const TEAM = 4u;

// All threads must call it.
fn score_block(kv_head: u32, row: u32, first: u32, thread: u32) -> array<vec4<f32>, QUADS> {
    let member = thread % TEAM;
    let leader = thread - member;
    var starts: array<u32, TEAM>;
    for (var i = 0u; i < TEAM; i++) {
        starts[i] = key_start(params.rope.capacity_blocks, kv_head, slot_of(row, first, leader + i));
    }

    // A column for each of the team's places.
    var parts: array<mat4x4<f32>, QUADS>;
    for (var four = member; four < DIM / 4u; four += TEAM) {
        let four_keys = mat4x4(
            four_of_key(starts[0], four), four_of_key(starts[1], four),
            four_of_key(starts[2], four), four_of_key(starts[3], four),
        );
        for (var q = 0u; q < QUADS; q++) { parts[q] += four_of_queries(q, four) * four_keys; }
    }

    for (var turn = 0u; turn < TEAM; turn++) {
        if member == turn {
            for (var q = 0u; q < QUADS; q++) {
                let at = q * BLOCK + leader;
                var sums = parts[q];
                if turn > 0u { sums += mat4x4(scores[at], scores[at + 1u], scores[at + 2u], scores[at + 3u]); }
                scores[at] = sums[0];
                scores[at + 1u] = sums[1];
                scores[at + 2u] = sums[2];
                scores[at + 3u] = sums[3];
            }
        }
        workgroupBarrier();
    }

    var own: array<vec4<f32>, QUADS>;
    for (var q = 0u; q < QUADS; q++) { own[q] = scores[q * BLOCK + thread]; }
    return own;
}
