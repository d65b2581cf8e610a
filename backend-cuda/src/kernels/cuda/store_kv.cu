// One warp takes one head of one token. The first KV_HEADS warps store a rotated key, and the next as many a value. If
// `queries` is given, HEADS more write the rotated queries there as halves, for the tensor cores.

// Stores a key or a value, of which a lane has every 32nd dimension.
template <class Element, u32 OWN>
INLINE void put(const float (&own)[OWN], u32 dims, Element* elements, float* scales, u64 index) {
#pragma unroll
    for (u32 i = 0; i < OWN; i++) {
        const u32 dim = i * WARP + threadIdx.x % WARP;
        float step = 1;
        if (Element::SCALED) {
            step = fmaxf(largest_of_lanes(fabsf(own[i])) / 127, 1e-30f);
            if (dim % WARP == 0 && dim < dims) scales[(index + dim) / 32] = step;
        }
        if (dim < dims) elements[index + dim].set(own[i] / step);
    }
}

KERNEL(HEAD_PARAMETERS, F16* queries) {
    await_earlier_kernels();
    const u32 task = blockIdx.x * WARPS + threadIdx.x / WARP, token = blockIdx.y, at = position + token;
    qkv += token * qkv_stride;
    rotation += token * rotation_stride;

    constexpr u32 OWN = (DIM + WARP - 1) / WARP;
    auto own_dim = [&](u32 i, u32 dims) { return min(i * WARP + threadIdx.x % WARP, dims - 1); };
    float own[OWN];
    if (task < KV_HEADS) {
        const float* key = qkv + (HEADS + task) * DIM;
#pragma unroll
        for (u32 i = 0; i < OWN; i++) own[i] = rotated(key, rotation, pairs, halves, own_dim(i, DIM));
        put(own, DIM, keys, key_scales, cache_index(task, context, at, DIM));
    } else if (task < 2 * KV_HEADS) {
        const u32 head = task - KV_HEADS;
        const float* value = qkv + (HEADS + head) * DIM + (LATENT ? DIM - LATENT : KV_HEADS * DIM);
#pragma unroll
        for (u32 i = 0; i < OWN; i++) own[i] = value[own_dim(i, VALUE_DIM)];
        put(own, VALUE_DIM, values, value_scales, cache_index(head, context, at, VALUE_DIM));
    } else if (queries && task < 2 * KV_HEADS + HEADS) {
        const u32 head = task - 2 * KV_HEADS;
#pragma unroll
        for (u32 i = 0; i < OWN; i++) own[i] = rotated_query(qkv, rotation, pairs, halves, head, own_dim(i, DIM));
        put(own, DIM, queries, nullptr, (u64(token) * HEADS + head) * DIM);
    }
}
