// One block takes ROWS query rows (tokens × heads) of one KV head through one split of the positions, a tile at a time,
// with a running softmax. A thread scores one position of the tile, and then mixes its own dimensions of all the
// tile's values.
constexpr u32 OWN_DIMS = (DIM + THREADS - 1) / THREADS;

KERNEL(HEAD_PARAMETERS, float* output, u32 output_stride, float* partials, u32 splits, u32 tokens, u32 tiles_per_split,
       float scale) {
    __shared__ float queries[DIM][ROWS], scores[THREADS][ROWS + 1], largest[ROWS], corrections[ROWS];
    const u32 thread = threadIdx.x, head = blockIdx.y;
    // Rows beyond the last repeat it, and are not stored.
    auto row_of = [&](u32 r) { return min(ROWS * blockIdx.x + r, tokens * GROUP - 1); };
    for (u32 i = thread; i < DIM * ROWS; i += THREADS) {
        u32 row = row_of(i / DIM), token = row / GROUP;
        const float* query = qkv + token * qkv_stride + (head * GROUP + row % GROUP) * DIM;
        queries[i % DIM][i / DIM] = scale * rotated(query, rotation + token * rotation_stride, pairs, halves, i % DIM);
    }
    if (thread < ROWS) largest[thread] = -1e30f;
    __syncthreads();

    float sums[ROWS][OWN_DIMS] = {}, totals[ROWS] = {};
    const u32 span = tiles_per_split * THREADS;
    const u32 end = min(position + row_of(ROWS - 1) / GROUP + 1, (blockIdx.z + 1) * span);
    for (u32 first = blockIdx.z * span; first < end; first += THREADS) {
        float own[ROWS] = {};
        const u32 at = min(first + thread, end - 1);
#pragma unroll 8
        for (u32 dim = 0; dim < DIM; dim++) {
            float key = keys[key_index(head, DIM, dim, context, at)].get();
            if (KEY_TYPE::SCALED) key *= key_scales[key_index(head, DIM / 32, dim / 32, context, at)];
#pragma unroll
            for (u32 r = 0; r < ROWS; r++) own[r] += key * queries[dim][r];
        }
#pragma unroll
        for (u32 r = 0; r < ROWS; r++)
            scores[thread][r] = own[r] = first + thread <= position + row_of(r) / GROUP ? own[r] : -2e30f;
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
                const u32 dim = min(d * THREADS + thread, DIM - 1);
                float value = values[value_index(head, DIM, dim, context, first + i)].get();
                if (VALUE_TYPE::SCALED) value *= value_scales[value_index(head, DIM / 32, dim / 32, context, first + i)];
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
        float* out = partials ? partials + part : output + token * output_stride + query_head * DIM;
        for (u32 d = 0; d < OWN_DIMS; d++)
            if (d * THREADS + thread < DIM) out[d * THREADS + thread] = partials ? sums[r][d] : sums[r][d] / totals[r];
        if (partials && thread == 0) out[DIM] = largest[r], out[DIM + 1] = totals[r];
    }
}
