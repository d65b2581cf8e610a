// The KV cache: keys and values, each as [head][slot][dimension], with any scales laid out likewise. A position's slot
// is its remainder by `slots`, which only a ring ever passes. With VALUES_IN_KEYS, `values` are the keys again.
#define HEAD_PARAMETERS                                                                                         \
    const float* qkv, u32 qkv_stride, const float* rotation, u32 rotation_stride, void* keys, void* key_scales, \
        void* values, void* value_scales, u32 pairs, u32 halves, u32 position, u32 slots

constexpr u32 GROUP = HEADS / KV_HEADS;
// LATENT is the length of a value that is the end of its key, or 0.
constexpr u32 VALUE_DIM = LATENT ? LATENT : DIM;
// The dimensions that come before a value in its stored row.
constexpr u32 VALUE_START = VALUES_IN_KEYS ? DIM - LATENT : 0;
// A split's result for one query: its sums, its maximum and its total weight.
constexpr u32 PARTIAL = VALUE_DIM + 2;
// The running maximum starts here, and a hidden position scores lower still, so that it weighs nothing.
constexpr float LOWEST_SCORE = -1e30f, HIDDEN_SCORE = -2e30f;

using Key = KEY_TYPE<DIM>;
using Value = VALUE_TYPE<VALUE_START + VALUE_DIM>;

INLINE u64 cache_row(u32 head, u32 slots, u32 slot) { return u64(head) * slots + slot; }

// One dimension of a token's rotated query. Latent queries have all their ends first, and then all their starts.
INLINE float rotated_query(const float* qkv, const float* cosines, u32 pairs, bool halves, u32 head, u32 dim) {
    constexpr u32 START = DIM - LATENT;
    if (dim >= START) return qkv[head * LATENT + dim - START];
    return rotated(qkv + HEADS * LATENT + head * START, cosines, pairs, halves, dim);
}

