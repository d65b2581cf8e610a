// Attention in floats. One block takes ROWS query rows (tokens × heads) of one KV head through one split of the
// places, a tile at a time, with a running softmax. A thread scores one place of the tile, and then mixes its own
// dimensions of all the tile's values.
constexpr u32 OWN_DIMS = (VALUE_DIM + THREADS - 1) / THREADS;

KERNEL(HEAD_PARAMETERS, ATTEND_PARAMETERS) {
    __shared__ float queries[DIM][ROWS], scores[THREADS][ROWS + 1], largest[ROWS], corrections[ROWS];
    __shared__ u64 stored_rows[THREADS];
    await_earlier_kernels();
    const Sight sight = SIGHT(blockIdx.x);
    const u32 thread = threadIdx.x, first_row = sight.first_row, end = sight.end;
    for (u32 i = thread; i < DIM * ROWS; i += THREADS) {
        const u32 row = first_row + i / DIM, token = sight.token_of(row), query_head = sight.query_head_of(row);
        const u32 dim = i % DIM;
        const float query =
            rotated_query(qkv + token * qkv_stride, rotation + token * rotation_stride, pairs, halves, query_head, dim);
        queries[dim][i / DIM] = scale * query;
    }
    // A sink is a score without a value, which the first split has already seen.
    const bool sunk = sinks && blockIdx.z == 0;
    if (thread < ROWS)
        largest[thread] = sunk ? fmaxf(sinks[sight.query_head_of(first_row + thread)], LOWEST_SCORE) : LOWEST_SCORE;
    __syncthreads();

    float sums[ROWS][OWN_DIMS] = {}, totals[ROWS];
#pragma unroll
    for (u32 r = 0; r < ROWS; r++) totals[r] = sunk;
    for (u32 first = sight.start; first < end; first += THREADS) {
        float own[ROWS] = {};
        stored_rows[thread] = sight.stored_row(first + thread);
        const Key own_key = Key::at(keys, key_scales, stored_rows[thread]);
#pragma unroll 8
        for (u32 dim = 0; dim < DIM; dim++) {
            const float key = own_key.get(dim);
#pragma unroll
            for (u32 r = 0; r < ROWS; r++) own[r] += key * queries[dim][r];
        }
        // The age of a later place wraps round, to more than any window.
        auto age = [&](u32 r) { return sight.place_of(first_row + r) - (first + thread); };
#pragma unroll
        for (u32 r = 0; r < ROWS; r++)
            scores[thread][r] = own[r] = age(r) < window ? own[r] : HIDDEN_SCORE;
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
            const Value stored = Value::at(values, value_scales, stored_rows[i]);
#pragma unroll
            for (u32 d = 0; d < OWN_DIMS; d++) {
                const float value = stored.get(VALUE_START + min(d * THREADS + thread, VALUE_DIM - 1));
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
        const u32 row = first_row + r, token = sight.token_of(row), query_head = sight.query_head_of(row);
        if (row >= sight.rows_end) continue;
        const u32 part = ((token * HEADS + query_head) * splits + blockIdx.z) * PARTIAL;
        float* out = partials ? partials + part : output + token * output_stride + query_head * VALUE_DIM;
        for (u32 d = 0; d < OWN_DIMS; d++)
            if (d * THREADS + thread < VALUE_DIM)
                out[d * THREADS + thread] = partials ? sums[r][d] : sums[r][d] / totals[r];
        if (partials && thread == 0) out[VALUE_DIM] = largest[r], out[VALUE_DIM + 1] = totals[r];
    }
}
