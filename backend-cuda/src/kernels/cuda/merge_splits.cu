// One block joins the splits' results for 32 dimensions of one head of one token. Its warps share the splits out.
KERNEL(float* output, u32 output_stride, const float* partials, u32 splits) {
    __shared__ float warp_sums[WARPS][WARP], warp_totals[WARPS];
    await_earlier_kernels();
    const u32 lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, dim = blockIdx.z * WARP + lane;
    partials += (blockIdx.y * HEADS + blockIdx.x) * splits * PARTIAL;

    float largest = HIDDEN_SCORE;
#pragma unroll 4
    for (u32 split = lane; split < splits; split += WARP) largest = fmaxf(largest, partials[split * PARTIAL + VALUE_DIM]);
    largest = largest_of_lanes(largest);

    float sum = 0, total = 0;
#pragma unroll 8
    for (u32 split = warp; split < splits; split += WARPS) {
        const float* part = partials + split * PARTIAL;
        const float share = expf(part[VALUE_DIM] - largest);
        sum += share * part[min(dim, VALUE_DIM - 1)];
        total += share * part[VALUE_DIM + 1];
    }
    warp_sums[warp][lane] = sum;
    if (lane == 0) warp_totals[warp] = total;
    __syncthreads();
    if (warp != 0 || dim >= VALUE_DIM) return;
    for (u32 other = 1; other < WARPS; other++) sum += warp_sums[other][lane], total += warp_totals[other];
    output[blockIdx.y * output_stride + blockIdx.x * VALUE_DIM + dim] = sum / total;
}
