// The indexer's scores. One block scores THREADS × OWN_POOLS pools for TOKENS tokens, HEADS_AT_ONCE of their heads at a
// time. The rotated queries are in shared memory, from which a warp's lanes all read the same ones. A thread reads its
// own pools' keys, a whole sector of 32 bytes at a time, and keeps their products with all those queries in registers.
//
// Blocks that run together differ in their tokens, and so find the keys in the L2 cache.
constexpr u32 ROWS = TOKENS * HEADS_AT_ONCE;

KERNEL_WITH_ROOM_FOR(2)(const float* queries, u32 queries_stride, const float* rotation, u32 rotation_stride, u32 pairs,
                        const float* head_weights, u32 weights_stride, const float* keys, u32 keys_stride,
                        float* scores, u32 scores_stride, u32 tokens, u32 pools) {
    __shared__ Quad staged[ROWS][DIM / 4];
    __shared__ float weights[ROWS];
    await_earlier_kernels();
    // Tokens and pools beyond the last repeat it, and are not stored.
    auto token_of = [&](u32 row) { return min(blockIdx.x * TOKENS + row / HEADS_AT_ONCE, tokens - 1); };
    auto pool_of = [&](u32 i) { return (blockIdx.y * OWN_POOLS + i) * THREADS + threadIdx.x; };

    float totals[TOKENS][OWN_POOLS] = {};
    for (u32 first_head = 0; first_head < HEADS; first_head += HEADS_AT_ONCE) {
        if (first_head > 0) __syncthreads();
#pragma unroll 4
        for (u32 at = threadIdx.x; at < ROWS * DIM; at += THREADS) {
            const u32 row = at / DIM, dim = at % DIM, token = token_of(row), head = first_head + row % HEADS_AT_ONCE;
            const float* query = queries + token * queries_stride + min(head, HEADS - 1) * DIM;
            staged[row][dim / 4].values[dim % 4] = rotated(query, rotation + token * rotation_stride, pairs, true, dim);
            if (dim == 0)
                weights[row] = head >= HEADS ? 0 : head_weights ? head_weights[token * weights_stride + head] : 1;
        }
        __syncthreads();

        float products[ROWS][OWN_POOLS] = {};
        // With few rows the time goes into reading keys, so more of them are read at once.
#pragma unroll(ROWS <= 8 ? 4 : 1)
        for (u32 quad = 0; quad < DIM / 4; quad += 2) {
            Quad own[OWN_POOLS][2];
#pragma unroll
            for (u32 i = 0; i < 2 * OWN_POOLS; i++) {
                const float* key = keys + min(pool_of(i / 2), pools - 1) * keys_stride;
                own[i / 2][i % 2] = reinterpret_cast<const Quad*>(key)[quad + i % 2];
            }
#pragma unroll
            for (u32 at = 0; at < 2 * ROWS; at++) {
                const Quad query = staged[at / 2][quad + at % 2];
#pragma unroll
                for (u32 i = 0; i < 4 * OWN_POOLS; i++)
                    products[at / 2][i / 4] += query.values[i % 4] * own[i / 4][at % 2].values[i % 4];
            }
        }
#pragma unroll
        for (u32 row = 0; row < ROWS; row++) {
#pragma unroll
            for (u32 i = 0; i < OWN_POOLS; i++)
                totals[row / HEADS_AT_ONCE][i] += weights[row] * fmaxf(products[row][i], 0);
        }
    }

#pragma unroll
    for (u32 nth = 0; nth < TOKENS; nth++) {
        const u32 token = blockIdx.x * TOKENS + nth;
#pragma unroll
        for (u32 i = 0; i < OWN_POOLS; i++)
            if (token < tokens && pool_of(i) < pools) scores[token * scores_stride + pool_of(i)] = totals[nth][i];
    }
}
