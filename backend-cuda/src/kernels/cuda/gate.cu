// One thread for each element. `gate_step` is 0 if one column of gates serves for all.
KERNEL(const float* gates, u32 gates_stride, const float* ups, u32 ups_stride, float* output, u32 output_stride,
       u32 width, u32 gate_step, GATING_PARAMETERS) {
    await_earlier_kernels();
    const u32 row = blockIdx.y, column = blockIdx.x * THREADS + threadIdx.x;
    if (column >= width) return;
    const float gate = gates[row * gates_stride + column * gate_step];
    output[row * output_stride + column] = GATING.apply(gate, ups[row * ups_stride + column]);
}
