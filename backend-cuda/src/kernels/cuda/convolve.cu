// A thread takes one column through one run of tokens. A run is no shorter than the state, so only the first reads the
// state, and may then replace it.
KERNEL(const float* input, u32 input_stride, float* output, u32 output_stride, const float* weight, float* state,
       u32 width, u32 tokens, u32 taps, u32 run, u32 fresh) {
    await_earlier_kernels();
    const u32 column = blockIdx.x * THREADS + threadIdx.x, earlier = taps - 1;
    if (column >= width) return;
    // The state's tokens, and then the input's.
    auto history = [&](u32 at) {
        return at >= earlier ? input[(at - earlier) * input_stride + column] : fresh ? 0 : state[at * width + column];
    };
    for (u32 token = blockIdx.y * run; token < min(tokens, (blockIdx.y + 1) * run); token++) {
        float sum = 0;
#pragma unroll 4
        for (u32 tap = 0; tap < taps; tap++) sum += history(token + tap) * weight[tap * width + column];
        output[token * output_stride + column] = sum * sigmoid(sum);
    }
    if (blockIdx.y == 0)
        for (u32 at = 0; at < earlier; at++) state[at * width + column] = history(tokens + at);
}
