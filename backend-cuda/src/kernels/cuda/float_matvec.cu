// One block multiplies one row of a plain F32 matrix, such as a router's, by one token.
KERNEL(const float* weights, u32 cols, const float* input, u32 input_stride, float* output, u32 output_stride,
       float scale, u32 accumulate) {
    __shared__ float warp_sums[WARPS];
    const Quad* row = reinterpret_cast<const Quad*>(weights + u64(blockIdx.x) * cols);
    const Quad* token = reinterpret_cast<const Quad*>(input + blockIdx.y * input_stride);
    for (u32 quad = threadIdx.x; quad < cols / 4; quad += THREADS) prefetch(row + quad);
    await_earlier_kernels();

    float sum = 0;
#pragma unroll 4
    for (u32 quad = threadIdx.x; quad < cols / 4; quad += THREADS) {
        const Quad w = row[quad], x = token[quad];
        for (u32 i = 0; i < 4; i++) sum += w.values[i] * x.values[i];
    }
    sum = sum_of_lanes(sum);
    if (threadIdx.x % WARP == 0) warp_sums[threadIdx.x / WARP] = sum;
    __syncthreads();
    if (threadIdx.x != 0) return;
    for (u32 warp = 1; warp < WARPS; warp++) sum += warp_sums[warp];
    float& out = output[blockIdx.y * output_stride + blockIdx.x];
    out = scale * sum + (accumulate ? out : 0.0f);
}
