// One block for each token chooses groups, then experts by their biased weights, and orders those by their logits.
KERNEL(const float* logits, u32 logits_stride, float* routing, u32 routing_stride, u32 experts, u32 top_k,
       u32 normalise, const float* bias, u32 groups, u32 kept_groups) {
    __shared__ float scores[MOST_EXPERTS];
    __shared__ int keys[MOST_EXPERTS], group_keys[MOST_EXPERTS / 2];
    __shared__ u32 chosen[MOST_EXPERTS];
    await_earlier_kernels();
    logits += blockIdx.x * logits_stride;
    routing += blockIdx.x * routing_stride;

    for (u32 expert = threadIdx.x; expert < experts; expert += THREADS)
        keys[expert] = key_of(scores[expert] = sigmoid(logits[expert]) + bias[expert]);
    __syncthreads();
    if (kept_groups < groups) {
        const u32 size = experts / groups;
        for (u32 group = threadIdx.x; group < groups; group += THREADS) {
            float best = -3e38f, second = -3e38f;
            for (u32 expert = group * size; expert < (group + 1) * size; expert++)
                second = fmaxf(second, fminf(best, scores[expert])), best = fmaxf(best, scores[expert]);
            group_keys[group] = key_of(best + second);
        }
        __syncthreads();
        for (u32 expert = threadIdx.x; expert < experts; expert += THREADS)
            if (place_of(expert / size, group_keys, groups) >= kept_groups) keys[expert] = BELOW_EVERY_KEY;
        __syncthreads();
    }
    for (u32 expert = threadIdx.x; expert < experts; expert += THREADS) {
        const u32 place = keys[expert] == BELOW_EVERY_KEY ? top_k : place_of(expert, keys, experts);
        if (place < top_k) chosen[place] = expert;
    }
    __syncthreads();
    for (u32 at = threadIdx.x; at < top_k; at += THREADS) {
        const u32 expert = chosen[at];
        u32 place = 0;
        float total = 0;
        for (const u32* other = chosen; other < chosen + top_k; other++) {
            place += beats(key_of(logits[*other]), *other, key_of(logits[expert]), expert);
            total += sigmoid(logits[*other]);
        }
        routing[place] = expert;
        routing[top_k + place] = sigmoid(logits[expert]) / (normalise ? total + 1e-20f : 1); // all may underflow
    }
}
