// One thread for each element. The transform's span is a warp, so its five rounds are shuffles. The heads from
// `first_column` to `end_column` are rotated first; without rope there are none.
KERNEL(
    const float* input, u32 input_stride, float* output, u32 output_stride, const float* rotation, u32 rotation_stride,
    u32 width, u32 first_column, u32 end_column, u32 head_dim, u32 pairs, u32 halves
) {
    await_earlier_kernels();
    const u32 column = blockIdx.x * THREADS + threadIdx.x;
    // A row is whole spans, so a warp leaves together.
    if (column >= width) return;
    const float* own = input + blockIdx.y * input_stride + column;
    float value = *own;

    const u32 dimension = (column - first_column) % head_dim;
    if (column >= first_column && column < end_column && dimension < 2 * pairs) {
        const bool is_second = halves ? dimension >= pairs : dimension % 2 == 1;
        const u32 gap = halves ? pairs : 1;
        const float* cosine = rotation + blockIdx.y * rotation_stride + (halves ? dimension % pairs : dimension / 2);
        value = value * cosine[0] + (is_second ? *(own - gap) : -*(own + gap)) * cosine[pairs];
    }
#pragma unroll
    for (u32 gap = 1; gap < WARP; gap *= 2) {
        const float partner = __shfl_xor_sync(WHOLE_WARP, value, gap);
        value = threadIdx.x & gap ? partner - value : partner + value;
    }
    output[blockIdx.y * output_stride + column] = value / sqrtf(float(WARP));
}
