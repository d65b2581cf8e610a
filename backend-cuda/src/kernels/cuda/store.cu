// output = scale × input, or +=. One thread for each element.
KERNEL(const float* input, u32 input_stride, u32 width, float* output, u32 output_stride, float scale, u32 accumulate) {
    await_earlier_kernels();
    const u32 column = blockIdx.x * THREADS + threadIdx.x;
    if (column < width) {
        float& out = output[blockIdx.y * output_stride + column];
        out = scale * input[blockIdx.y * input_stride + column] + (accumulate ? out : 0.0f);
    }
}
