// One thread for each element.
KERNEL(float* values, u32 stride, u32 width, float cap) {
    await_earlier_kernels();
    const u32 column = blockIdx.x * THREADS + threadIdx.x;
    if (column >= width) return;
    float& value = values[blockIdx.y * stride + column];
    value = cap * tanhf(value / cap);
}
