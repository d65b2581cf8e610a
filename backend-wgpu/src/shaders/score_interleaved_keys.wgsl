// For attend.wgsl, where a block's keys take turns word by word: each thread scores its own place.

fn score_block(kv_head: u32, row: u32, first: u32, thread: u32) -> array<vec4<f32>, QUADS> {
    let start = key_start(params.rope.capacity_blocks, kv_head, slot_of(row, first, thread));
    var own: array<vec4<f32>, QUADS>;
    for (var four = 0u; four < DIM / 4u; four++) {
        let key = four_of_key(start, four);
        for (var q = 0u; q < QUADS; q++) { own[q] += four_of_queries(q, four) * key; }
    }
    return own;
}
