// A product's input. It may be the gates of a feed-forward network, with their ups `up_offset` floats further on: the
// activation is then applied as they are read, which spares it a kernel of its own.
#define INPUT_PARAMETERS const float* input, u32 input_stride, u32 up_offset, GATING_PARAMETERS

// Neighbouring lanes take a group of 32 activations together, four each.
constexpr u32 GROUP_LANES = 8;

INLINE Quad read_quad(const float* first, u32 up_offset, const Gating& gating) {
    Quad quad = *reinterpret_cast<const Quad*>(first);
    if (up_offset) {
        const Quad ups = *reinterpret_cast<const Quad*>(first + up_offset);
#pragma unroll
        for (u32 i = 0; i < 4; i++) quad.values[i] = gating.apply(quad.values[i], ups.values[i]);
    }
    return quad;
}

// Each `put_quad` takes a lane's part of a group, which is stored unless `group` is null. A whole warp calls it.
INLINE void put_quad(Floats* group, const Quad& quad) {
    if (group) reinterpret_cast<Quad*>(group->values)[threadIdx.x % GROUP_LANES] = quad;
}

// Rounds to 8 bits. A NaN rounds to 0, but lives on in the sums.
INLINE void put_quad(QuantisedActivations* group, const Quad& quad) {
    float largest = 0;
#pragma unroll
    for (u32 i = 0; i < 4; i++) largest = fmaxf(largest, fabsf(quad.values[i]));
    largest = largest_of_lanes<GROUP_LANES>(largest);
    const float scale = largest * (1.0f / 127), inverse = largest > 1e-30f ? 127 / largest : 0;

    u32 quants = 0;
    float sum = 0;
#pragma unroll
    for (u32 i = 0; i < 4; i++) {
        const float quant = rintf(quad.values[i] * inverse);
        sum += quant;
        quants |= (quant == quant ? u32(int(quant)) & 255 : 0) << 8 * i;
    }
    const float half_sum = scale * sum_of_lanes<GROUP_LANES / 2>(sum);
    const float whole_sum = half_sum + __shfl_xor_sync(WHOLE_WARP, half_sum, GROUP_LANES / 2);
    if (!group) return;
    const u32 lane = threadIdx.x % GROUP_LANES;
    group->quants[lane] = quants;
    if (lane % 4 == 0) group->sums[lane / 4] = half_sum;
    if (lane == 0) group->scale = scale, group->sum = whole_sum;
}
