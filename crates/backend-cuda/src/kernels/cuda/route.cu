// One block for each token. An expert's place is the number of experts that beat it, which needs no sort.
KERNEL(const float* logits, u32 logits_stride, float* routing, u32 routing_stride, u32 experts, u32 top_k,
       u32 normalise) {
    // As integers that order like the floats, so that even NaNs give every expert a place of its own.
    __shared__ int keys[MOST_EXPERTS];
    __shared__ float sorted[MOST_EXPERTS];
    logits += blockIdx.x * logits_stride;
    routing += blockIdx.x * routing_stride;

    for (u32 expert = threadIdx.x; expert < experts; expert += THREADS) {
        int bits = __float_as_int(logits[expert]);
        keys[expert] = bits < 0 ? -(bits & 0x7fffffff) : bits;
    }
    __syncthreads();
    for (u32 expert = threadIdx.x; expert < experts; expert += THREADS) {
        u32 place = 0;
        for (u32 other = 0; other < experts; other++)
            place += keys[other] > keys[expert] || (keys[other] == keys[expert] && other < expert);
        sorted[place] = logits[expert];
        if (place < top_k) routing[place] = expert;
    }
    __syncthreads();
    for (u32 place = threadIdx.x; place < top_k; place += THREADS) {
        float total = 0;
        for (u32 other = 0; other < (normalise ? top_k : experts); other++) total += expf(sorted[other] - sorted[0]);
        routing[top_k + place] = expf(sorted[place] - sorted[0]) / total;
    }
}
