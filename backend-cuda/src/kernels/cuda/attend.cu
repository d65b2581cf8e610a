// Attention in floats. One block takes ROWS query rows (tokens × heads) of one KV head through one split of the
// positions, a tile at a time, with a running softmax. A thread scores one position of the tile, and then mixes its own
// dimensions of all the tile's values.
constexpr u32 OWN_DIMS = (VALUE_DIM + THREADS - 1) / THREADS;

KERNEL(HEAD_PARAMETERS, ATTEND_PARAMETERS) {
    __shared__ float queries[DIM][ROWS], scores[THREADS][ROWS + 1], largest[ROWS], corrections[ROWS];
    await_earlier_kernels();
    const u32 thread = threadIdx.x, head = blockIdx.y;
    // Rows beyond the last repeat it, and are not stored.
    auto row_of = [&](u32 r) { return min(ROWS * blockIdx.x + r, tokens * GROUP - 1); };
    auto position_of = [&](u32 r) { return position + row_of(r) / GROUP; };
    for (u32 i = thread; i < DIM * ROWS; i += THREADS) {
        const u32 row = row_of(i / DIM), token = row / GROUP, query_head = head * GROUP + row % GROUP, dim = i % DIM;
        const float query =
            rotated_query(qkv + token * qkv_stride, rotation + token * rotation_stride, pairs, halves, query_head, dim);
        queries[dim][i / DIM] = scale * query;
    }
    // A sink is a score without a value, which the first split has already seen.
    const bool sunk = sinks && blockIdx.z == 0;
    if (thread < ROWS)
        largest[thread] = sunk ? fmaxf(sinks[head * GROUP + row_of(thread) % GROUP], LOWEST_SCORE) : LOWEST_SCORE;
    __syncthreads();

    float sums[ROWS][OWN_DIMS] = {}, totals[ROWS];
#pragma unroll
    for (u32 r = 0; r < ROWS; r++) totals[r] = sunk;
    const u32 own_tile = first_tile + blockIdx.z * tiles_per_split;
    const u32 first_seen = position_of(0) + 1 - min(window, position_of(0) + 1);
    const u32 end = min(position_of(ROWS - 1) + 1, (own_tile + tiles_per_split) * THREADS);
    for (u32 first = max(own_tile, first_seen / THREADS) * THREADS; first < end; first += THREADS) {
        float own[ROWS] = {};
        const u64 own_key = cache_index(head, context, min(first + thread, end - 1), DIM);
#pragma unroll 8
        for (u32 dim = 0; dim < DIM; dim++) {
            const float key = read_cache(keys, key_scales, own_key + dim);
#pragma unroll
            for (u32 r = 0; r < ROWS; r++) own[r] += key * queries[dim][r];
        }
        // The age of a later position wraps round, to more than any window.
#pragma unroll
        for (u32 r = 0; r < ROWS; r++)
            scores[thread][r] = own[r] = position_of(r) - (first + thread) < window ? own[r] : HIDDEN_SCORE;
        __syncthreads();
        if (thread < ROWS) {
            float most = largest[thread];
            for (u32 i = 0; i < THREADS; i++) most = fmaxf(most, scores[i][thread]);
            corrections[thread] = expf(largest[thread] - most), largest[thread] = most;
        }
        __syncthreads();
#pragma unroll
        for (u32 r = 0; r < ROWS; r++) {
            scores[thread][r] = expf(own[r] - largest[r]);
            totals[r] *= corrections[r];
            for (u32 d = 0; d < OWN_DIMS; d++) sums[r][d] *= corrections[r];
        }
        __syncthreads();
#pragma unroll 4
        for (u32 i = 0; i < min(THREADS, end - first); i++) {
#pragma unroll
            for (u32 d = 0; d < OWN_DIMS; d++) {
                const u32 dim = min(d * THREADS + thread, VALUE_DIM - 1);
                const u64 index = cache_index(head, context, first + i, VALUE_DIM) + dim;
                const float value = read_cache(values, value_scales, index);
#pragma unroll
                for (u32 r = 0; r < ROWS; r++) sums[r][d] += value * scores[i][r];
            }
#pragma unroll
            for (u32 r = 0; r < ROWS; r++) totals[r] += scores[i][r];
        }
        __syncthreads();
    }

#pragma unroll
    for (u32 r = 0; r < ROWS; r++) {
        const u32 row = ROWS * blockIdx.x + r, token = row / GROUP, query_head = head * GROUP + row % GROUP;
        if (token >= tokens) continue;
        const u32 part = ((token * HEADS + query_head) * splits + blockIdx.z) * PARTIAL;
        float* out = partials ? partials + part : output + token * output_stride + query_head * VALUE_DIM;
        for (u32 d = 0; d < OWN_DIMS; d++)
            if (d * THREADS + thread < VALUE_DIM)
                out[d * THREADS + thread] = partials ? sums[r][d] : sums[r][d] / totals[r];
        if (partials && thread == 0) out[VALUE_DIM] = largest[r], out[VALUE_DIM + 1] = totals[r];
    }
}
