// One block joins the splits' results for one head of one token.
KERNEL(float* output, u32 output_stride, const float* partials, u32 splits) {
    partials += (blockIdx.y * HEADS + blockIdx.x) * splits * PARTIAL;
    float largest = partials[VALUE_DIM];
    for (u32 split = 1; split < splits; split++) largest = fmaxf(largest, partials[split * PARTIAL + VALUE_DIM]);
    for (u32 dim = threadIdx.x; dim < VALUE_DIM; dim += THREADS) {
        float sum = 0, total = 0;
        for (const float* part = partials; part < partials + splits * PARTIAL; part += PARTIAL) {
            float share = expf(part[VALUE_DIM] - largest);
            sum += share * part[dim], total += share * part[VALUE_DIM + 1];
        }
        output[blockIdx.y * output_stride + blockIdx.x * VALUE_DIM + dim] = sum / total;
    }
}
