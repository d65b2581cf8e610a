// One block stores one token's key, rotated, and its value for one head.

// Writes one element, and for the first of each 32 their scale.
template <class Element>
INLINE void put(const float* head, u32 dim, Element& element, float* scales, u64 scale_index) {
    float step = 1;
    if (Element::SCALED) {
        float largest = 0;
        for (u32 i = 0; i < 32; i++) largest = fmaxf(largest, fabsf(head[dim / 32 * 32 + i]));
        step = fmaxf(largest / 127, 1e-30f);
        if (dim % 32 == 0) scales[scale_index] = step;
    }
    element.set(head[dim] / step);
}

KERNEL(HEAD_PARAMETERS) {
    __shared__ float key[DIM];
    const u32 head = blockIdx.x, at = position + blockIdx.y;
    const float* unrotated = qkv + blockIdx.y * qkv_stride + (HEADS + head) * DIM;
    const float* value = unrotated + (LATENT ? DIM - LATENT : KV_HEADS * DIM);
    for (u32 dim = threadIdx.x; dim < DIM; dim += THREADS)
        key[dim] = rotated(unrotated, rotation + blockIdx.y * rotation_stride, pairs, halves, dim);
    __syncthreads();
    for (u32 dim = threadIdx.x; dim < DIM; dim += THREADS)
        put(key, dim, keys[key_index(head, DIM, dim, context, at)], key_scales,
            key_index(head, DIM / 32, dim / 32, context, at));
    for (u32 dim = threadIdx.x; dim < VALUE_DIM; dim += THREADS)
        put(value, dim, values[value_index(head, VALUE_DIM, dim, context, at)], value_scales,
            value_index(head, VALUE_DIM / 32, dim / 32, context, at));
}
