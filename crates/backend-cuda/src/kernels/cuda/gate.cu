// Every activation in one form. `gate_step` is 0 if one column of gates serves for all.
KERNEL(const float* gates, u32 gates_stride, const float* ups, u32 ups_stride, float* output, u32 output_stride,
       u32 width, u32 gate_step, u32 times_gate, float slope, float limit, float shift) {
    u32 column = blockIdx.x * THREADS + threadIdx.x;
    if (column >= width) return;
    // Not `fminf`, which would hide a NaN.
    auto at_most = [&](float value) { return value > limit ? limit : value; };
    const float gate = at_most(gates[blockIdx.y * gates_stride + column * gate_step]);
    const float up = -at_most(-at_most(ups[blockIdx.y * ups_stride + column]));
    output[blockIdx.y * output_stride + column] = (times_gate ? gate : 1) * sigmoid(slope * gate) * (up + shift);
}
