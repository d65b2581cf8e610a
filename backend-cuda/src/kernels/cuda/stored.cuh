// The forms of a stored key or value of DIMS dimensions. `at` finds one by its row among a cache's elements and scales.
// A whole warp calls `put`, for 32 dimensions that start at a multiple of 32.

template <u32 DIMS>
struct F32 {
    float* elements;

    static INLINE F32 at(void* elements, void*, u64 row) { return {static_cast<float*>(elements) + row * DIMS}; }
    INLINE float get(u32 dim) const { return elements[dim]; }
    INLINE void put(u32 dim, float value) const {
        if (dim < DIMS) elements[dim] = value;
    }
};

template <u32 DIMS>
struct F16 {
    u16* elements;

    static INLINE F16 at(void* elements, void*, u64 row) { return {static_cast<u16*>(elements) + row * DIMS}; }
    INLINE float get(u32 dim) const { return from_half(elements[dim]); }
    INLINE void put(u32 dim, float value) const {
        if (dim < DIMS) elements[dim] = to_half(value);
    }
};

// Bytes that are offset by 128, and a float that scales each 32.
template <u32 DIMS>
struct Q8_0 {
    u8* quants;
    float* scales;

    static INLINE Q8_0 at(void* elements, void* scales, u64 row) {
        return {static_cast<u8*>(elements) + row * DIMS, static_cast<float*>(scales) + row * (DIMS / 32)};
    }

    INLINE float get(u32 dim) const { return (quants[dim] - 128.0f) * scales[dim / 32]; }

    INLINE void put(u32 dim, float value) const {
        const float scale = fmaxf(largest_of_lanes(fabsf(value)) / 127, 1e-30f);
        if (dim % 32 == 0) scales[dim / 32] = scale;
        quants[dim] = u8(roundf(value / scale) + 128);
    }
};

// Nibbles that are offset by 8, the earlier dimension in a byte's low one, and a half that scales each 32. A row's
// scales fill whole words.
template <u32 DIMS>
struct Q4_0 {
    u8* quants;
    u16* scales;

    static INLINE Q4_0 at(void* elements, void* scales, u64 row) {
        constexpr u32 SCALE_WORDS = (DIMS / 32 + 1) / 2;
        return {static_cast<u8*>(elements) + row * (DIMS / 2), static_cast<u16*>(scales) + row * 2 * SCALE_WORDS};
    }

    INLINE float get(u32 dim) const {
        return ((quants[dim / 2] >> dim % 2 * 4 & 15) - 8.0f) * from_half(scales[dim / 32]);
    }

    // The first value of the largest magnitude becomes −8, as `KvCache::key_type` in the back ends' API asks.
    INLINE void put(u32 dim, float value) const {
        const bool is_extreme = fabsf(value) == largest_of_lanes(fabsf(value));
        const u32 first_extreme = 31 - u32(largest_of_lanes(is_extreme ? 31 - dim % 32 : 0));
        const float scale = __shfl_sync(WHOLE_WARP, value, first_extreme) / -8;
        const float quant = scale == 0 ? 8 : fminf(floorf(value / scale + 8.5f), 15);
        const float next_quant = __shfl_xor_sync(WHOLE_WARP, quant, 1);
        if (dim % 32 == 0) scales[dim / 32] = to_half(scale);
        if (dim % 2 == 0) quants[dim / 2] = u8(quant + 16 * next_quant);
    }
};

