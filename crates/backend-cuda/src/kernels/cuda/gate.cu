KERNEL(const float* input, u32 input_stride, float* output, u32 output_stride, u32 width) {
    u32 column = blockIdx.x * THREADS + threadIdx.x;
    if (column < width) {
        const float* gate = input + blockIdx.y * input_stride + column;
        output[blockIdx.y * output_stride + column] = gate[0] / (1 + expf(-gate[0])) * gate[width];
    }
}
