// Adds each token's weighted expert results, in the router's order.
KERNEL(ROUTING_PARAMETERS, float* output, u32 output_stride, const float* results, u32 width, float scale) {
    const Routing routing = ROUTING;
    u32 column = blockIdx.x * THREADS + threadIdx.x;
    if (column >= width) return;
    float sum = 0;
    for (u32 use = blockIdx.y * top_k; use < (blockIdx.y + 1) * top_k; use++)
        if (routing.slot(routing.expert(use)) != ABSENT) sum += routing.weight(use) * results[use * width + column];
    output[blockIdx.y * output_stride + column] += scale * sum;
}
