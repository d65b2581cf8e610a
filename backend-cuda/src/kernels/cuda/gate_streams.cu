// One thread for each element of the output.
KERNEL(const float* streams, u32 streams_stride, const float* gates, u32 gates_stride, float* output, u32 output_stride,
       u32 width) {
    await_earlier_kernels();
    const u32 token = blockIdx.y, column = blockIdx.x * THREADS + threadIdx.x;
    if (column >= width) return;
    streams += token * streams_stride + column;
    gates += token * gates_stride + column;
    float sum = 0;
#pragma unroll
    for (u32 stream = 0; stream < STREAMS; stream++) sum += sigmoid(gates[stream * width]) * streams[stream * width];
    output[token * output_stride + column] = sum / STREAMS;
}
