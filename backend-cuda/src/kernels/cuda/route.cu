// One block for each token.
KERNEL(const float* logits, u32 logits_stride, float* routing, u32 routing_stride, u32 experts, u32 top_k,
       u32 normalise) {
    __shared__ int keys[MOST_EXPERTS];
    __shared__ float sorted[MOST_EXPERTS];
    await_earlier_kernels();
    logits += blockIdx.x * logits_stride;
    routing += blockIdx.x * routing_stride;

    for (u32 expert = threadIdx.x; expert < experts; expert += THREADS) keys[expert] = key_of(logits[expert]);
    __syncthreads();
    for (u32 expert = threadIdx.x; expert < experts; expert += THREADS) {
        u32 place = place_of(expert, keys, experts);
        sorted[place] = logits[expert];
        if (place < top_k) routing[place] = expert;
    }
    __syncthreads();
    if (threadIdx.x >= WARP) return;
    const u32 summed = normalise ? top_k : experts;
    float total = 0;
    for (u32 place = threadIdx.x; place < summed; place += WARP) total += expf(sorted[place] - sorted[0]);
    total = sum_of_lanes(total);
    for (u32 place = threadIdx.x; place < top_k; place += WARP)
        routing[top_k + place] = expf(sorted[place] - sorted[0]) / total;
}
