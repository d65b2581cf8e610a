// One block for each span of each row. The output may be the input.
KERNEL(const float* input, u32 input_stride, float* output, u32 output_stride, const float* weight, u32 span,
       float epsilon) {
    __shared__ float squares[THREADS];
    input += blockIdx.y * input_stride + blockIdx.x * span;
    output += blockIdx.y * output_stride + blockIdx.x * span;
    weight += blockIdx.x * span;

    float sum = 0;
    for (u32 i = threadIdx.x; i < span; i += THREADS) sum += input[i] * input[i];
    squares[threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.x < 16) {
        for (u32 i = threadIdx.x + 16; i < THREADS; i += 16) sum += squares[i];
        squares[threadIdx.x] = sum;
    }
    __syncthreads();
    float total = 0;
    for (u32 i = 0; i < 16; i++) total += squares[i];
    float scale = rsqrtf(total / span + epsilon);
    for (u32 i = threadIdx.x; i < span; i += THREADS) output[i] = input[i] * scale * weight[i];
}
