// One thread rounds 32 activations to 8 bits.
KERNEL(const float* input, u32 input_stride, QuantisedActivations* output, u32 groups, u32 tokens) {
    u32 at = blockIdx.x * THREADS + threadIdx.x;
    if (at >= groups * tokens) return;
    const float* values = input + at / groups * input_stride + at % groups * 32;
    float largest = 0;
    for (u32 i = 0; i < 32; i++) largest = fmaxf(largest, fabsf(values[i]));

    QuantisedActivations x = {};
    x.scale = largest / 127;
    float inverse = largest > 1e-30f ? 127 / largest : 0;
#pragma unroll
    for (u32 i = 0; i < 32; i++) {
        float quant = rintf(values[i] * inverse);
        x.sums[i / 16] += quant * x.scale;
        x.quants[i / 4] |= (quant == quant ? u32(int(quant)) & 255 : 0) << i % 4 * 8;
    }
    output[at] = x;
}
