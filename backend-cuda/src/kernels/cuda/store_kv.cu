// One warp takes one head of one token. The first KV_HEADS warps store a rotated key, and the next as many a value,
// unless that lies in its key. If `queries` is given, HEADS more write the rotated queries there as halves, for the
// tensor cores.

// Stores DIMS dimensions, of which a lane has every 32nd. It reads them all first, so that their latencies overlap.
template <u32 DIMS, class Stored, class Read>
INLINE void put(Stored stored, Read read) {
    constexpr u32 OWN = (DIMS + WARP - 1) / WARP;
    const u32 lane = threadIdx.x % WARP;
    float own[OWN];
#pragma unroll
    for (u32 i = 0; i < OWN; i++) own[i] = read(min(i * WARP + lane, DIMS - 1));
#pragma unroll
    for (u32 i = 0; i < OWN; i++) stored.put(i * WARP + lane, own[i]);
}

KERNEL(HEAD_PARAMETERS, void* queries) {
    await_earlier_kernels();
    const u32 task = blockIdx.x * WARPS + threadIdx.x / WARP, token = blockIdx.y, slot = (position + token) % slots;
    qkv += token * qkv_stride;
    rotation += token * rotation_stride;

    if (task < KV_HEADS) {
        const float* key = qkv + (HEADS + task) * DIM;
        put<DIM>(Key::at(keys, key_scales, cache_row(task, slots, slot)),
                 [&](u32 dim) { return rotated(key, rotation, pairs, halves, dim); });
    } else if (task < 2 * KV_HEADS) {
        if (VALUES_IN_KEYS) return;
        const u32 head = task - KV_HEADS;
        const float* value = qkv + (HEADS + head) * DIM + (LATENT ? DIM - LATENT : KV_HEADS * DIM);
        put<VALUE_DIM>(Value::at(values, value_scales, cache_row(head, slots, slot)),
                       [&](u32 dim) { return value[dim]; });
    } else if (queries && task < 2 * KV_HEADS + HEADS) {
        const u32 head = task - 2 * KV_HEADS;
        put<DIM>(F16<DIM>::at(queries, nullptr, u64(token) * HEADS + head),
                 [&](u32 dim) { return rotated_query(qkv, rotation, pairs, halves, head, dim); });
    }
}
