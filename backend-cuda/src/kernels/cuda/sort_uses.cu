// One block for each expert gives its uses their places, and cuts those into batches. Places do not depend on timing,
// so sums repeat bit for bit. The order of a pass's batches is a race, and no result depends on it.
KERNEL(ROUTING_PARAMETERS, u32 tokens, u32* place_of_use, u32* token_at_place, PassSize* pass_sizes, Batch* batches,
       u32 batches_per_pass, u32 batch_uses) {
    __shared__ u32 own_counts[THREADS], earlier_counts[THREADS];
    await_earlier_kernels();
    const Routing routing = ROUTING;
    const u32 expert = blockIdx.x, slot = routing.slot(expert), thread = threadIdx.x;
    if (slot == ABSENT) return;

    // Each thread counts, among its own tokens, the uses of this expert and of those that come before it.
    u32 own = 0, earlier = 0;
    for (u32 token = thread; token < tokens; token += THREADS) {
#pragma unroll 8
        for (u32 nth = 0; nth < top_k; nth++) {
            const u32 used = routing.expert(token, nth);
            own += used == expert;
            earlier += used < expert && routing.slot(used) != ABSENT;
        }
    }
    own_counts[thread] = own;
    earlier_counts[thread] = earlier;
    __syncthreads();

    u32 start = 0, count = 0, before_own = 0;
    for (u32 other = 0; other < THREADS; other++) {
        start += earlier_counts[other];
        count += own_counts[other];
        before_own += other < thread ? own_counts[other] : 0;
    }
    u32 place = start + before_own;
    const u32 own_end = place + own;
    for (u32 token = thread; place < own_end; token += THREADS) {
        for (u32 nth = 0; nth < top_k; nth++) {
            if (routing.expert(token, nth) != expert) continue;
            place_of_use[token * top_k + nth] = place;
            token_at_place[place++] = token;
        }
    }

    if (thread != 0) return;
    for (u32 first = start; first < start + count;) {
        const u32 pass = first / PASS_USES, end = min(start + count, (pass + 1) * PASS_USES);
        Batch* next = batches + pass * batches_per_pass;
        next += atomicAdd(&pass_sizes[pass].batches, (end - first + batch_uses - 1) / batch_uses);
        atomicAdd(&pass_sizes[pass].uses, end - first);
        for (; first < end; first += batch_uses) *next++ = Batch{slot, first, min(batch_uses, end - first)};
        first = end;
    }
}
