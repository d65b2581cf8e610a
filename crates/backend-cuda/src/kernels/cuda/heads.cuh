// The KV cache: keys as [head][dimension][position] and values as [head][position][dimension]. Q8_0 offsets its
// elements by 128, and has a scale for each 32 dimensions, laid out likewise.
#define HEAD_PARAMETERS                                                                                         \
    const float* qkv, u32 qkv_stride, const float* rotation, u32 rotation_stride, KEY_TYPE* keys, float* key_scales, \
        VALUE_TYPE* values, float* value_scales, u32 pairs, u32 halves, u32 position, u32 context

constexpr u32 GROUP = HEADS / KV_HEADS;
// LATENT is the length of a value that is the end of its key, or 0.
constexpr u32 VALUE_DIM = LATENT ? LATENT : DIM;
// A split's result for one query: its sums, its maximum and its total weight.
constexpr u32 PARTIAL = VALUE_DIM + 2;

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

INLINE u64 key_index(u32 head, u32 dims, u32 dim, u32 context, u32 at) { return u64(head * dims + dim) * context + at; }
INLINE u64 value_index(u32 head, u32 dims, u32 dim, u32 context, u32 at) { return (u64(head) * context + at) * dims + dim; }

INLINE float rotated(const float* head, const float* cosines, u32 pairs, bool halves, u32 dim) {
    if (dim >= 2 * pairs) return head[dim];
    u32 pair = halves ? dim % pairs : dim / 2, gap = halves ? pairs : 1;
    bool is_second = halves ? dim >= pairs : dim % 2;
    return head[dim] * cosines[pair] + (is_second ? head[dim - gap] : -head[dim + gap]) * cosines[pairs + pair];
}

