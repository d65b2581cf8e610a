// Normalises spans of each row. A short span takes one warp, so that a block takes WARPS of them, and a long one takes
// the whole block. The output may be the input.
KERNEL(const float* input, u32 input_stride, float* output, u32 output_stride, const float* weight, u32 span, u32 spans,
       u32 span_threads, float epsilon) {
    __shared__ float warp_squares[WARPS];
    const u32 own_span = blockIdx.x * (THREADS / span_threads) + threadIdx.x / span_threads;
    const u32 first = own_span * span + threadIdx.x % span_threads;
    const u32 end = own_span < spans ? (own_span + 1) * span : 0;
    for (u32 column = first; column < end; column += span_threads) prefetch(weight + column);
    await_earlier_kernels();
    input += blockIdx.y * input_stride;
    output += blockIdx.y * output_stride;

    // A thread reads RUN values before it uses any, so that their latencies overlap.
    constexpr u32 RUN = 8;
    float squares = 0;
    for (u32 start = first; start < end; start += RUN * span_threads) {
#pragma unroll
        for (u32 i = 0; i < RUN; i++) {
            const u32 column = start + i * span_threads;
            const float value = column < end ? input[column] : 0;
            squares += value * value;
        }
    }
    squares = sum_of_lanes(squares);
    if (span_threads == THREADS) {
        if (threadIdx.x % WARP == 0) warp_squares[threadIdx.x / WARP] = squares;
        __syncthreads();
        squares = 0;
        for (u32 warp = 0; warp < WARPS; warp++) squares += warp_squares[warp];
    }

    const float scale = rsqrtf(squares / span + epsilon);
    for (u32 start = first; start < end; start += RUN * span_threads) {
        float normed[RUN];
#pragma unroll
        for (u32 i = 0; i < RUN; i++) {
            const u32 column = start + i * span_threads;
            normed[i] = column < end ? input[column] * scale * weight[column] : 0;
        }
#pragma unroll
        for (u32 i = 0; i < RUN; i++)
            if (start + i * span_threads < end) output[start + i * span_threads] = normed[i];
    }
}
