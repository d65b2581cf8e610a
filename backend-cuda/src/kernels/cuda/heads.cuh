// The KV cache: keys and values, each as [head][position][dimension]. Q8_0 offsets its elements by 128, and has a scale
// for each 32 dimensions, laid out likewise.
#define HEAD_PARAMETERS                                                                                              \
    const float* qkv, u32 qkv_stride, const float* rotation, u32 rotation_stride, KEY_TYPE* keys, float* key_scales, \
        VALUE_TYPE* values, float* value_scales, u32 pairs, u32 halves, u32 position, u32 context

// What both attention kernels take after those. With `partials`, results go there, to be merged. `rotated_queries` are
// halves, which `store_kv` writes for the tensor cores alone.
#define ATTEND_PARAMETERS                                                                             \
    float* output, u32 output_stride, float* partials, u32 splits, const float* sinks, u32 tokens, \
        u32 window, u32 first_tile, u32 tiles_per_split, float scale, const u32* rotated_queries

constexpr u32 GROUP = HEADS / KV_HEADS;
// LATENT is the length of a value that is the end of its key, or 0.
constexpr u32 VALUE_DIM = LATENT ? LATENT : DIM;
// A split's result for one query: its sums, its maximum and its total weight.
constexpr u32 PARTIAL = VALUE_DIM + 2;
// The running maximum starts here, and a hidden position scores lower still, so that it weighs nothing.
constexpr float LOWEST_SCORE = -1e30f, HIDDEN_SCORE = -2e30f;

struct F32 {
    static constexpr bool SCALED = false;
    float value;
    INLINE float get() const { return value; }
    INLINE void set(float to) { value = to; }
};

struct F16 {
    static constexpr bool SCALED = false;
    u16 bits;
    INLINE float get() const { return from_half(bits); }
    INLINE void set(float to) { bits = to_half(to); }
};

struct Q8_0 {
    static constexpr bool SCALED = true;
    u8 quant;
    INLINE float get() const { return quant - 128.0f; }
    INLINE void set(float to) { quant = u8(roundf(to) + 128); }
};

// The element at which a head's key or value of `dims` dimensions starts. Its scales start at a 32nd of that.
INLINE u64 cache_index(u32 head, u32 context, u32 at, u32 dims) { return (u64(head) * context + at) * dims; }

template <class Element>
INLINE float read_cache(const Element* elements, const float* scales, u64 index) {
    return elements[index].get() * (Element::SCALED ? scales[index / 32] : 1);
}

INLINE float rotated(const float* head, const float* cosines, u32 pairs, bool halves, u32 dim) {
    if (dim >= 2 * pairs) return head[dim];
    const bool is_second = halves ? dim >= pairs : dim % 2;
    const u32 gap = halves ? pairs : 1, pair = halves ? dim - is_second * pairs : dim / 2;
    return head[dim] * cosines[pair] + (is_second ? head[dim - gap] : -head[dim + gap]) * cosines[pairs + pair];
}

// One dimension of a token's rotated query. Latent queries have all their ends first, and then all their starts.
INLINE float rotated_query(const float* qkv, const float* cosines, u32 pairs, bool halves, u32 head, u32 dim) {
    constexpr u32 START = DIM - LATENT;
    if (dim >= START) return qkv[head * LATENT + dim - START];
    return rotated(qkv + HEADS * LATENT + head * START, cosines, pairs, halves, dim);
}
