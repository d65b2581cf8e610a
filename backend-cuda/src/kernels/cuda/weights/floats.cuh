// A row of floats may end within a group, so `weight` gives the ith of a row, and what lies beyond is zero.
template <class Type>
struct FloatType {
    using Weights = Floats;
    using Activations = Floats;

    static INLINE Floats unpack(const u32* tile, u32 row, u32 group, u32 cols) {
        Floats w;
#pragma unroll
        for (u32 i = 0; i < 32; i++) w.values[i] = 32 * group + i < cols ? Type::weight(tile + row, 32 * group + i) : 0;
        return w;
    }

    static INLINE Floats activations(const float* token, u32 group, u32 cols) {
        Floats x;
#pragma unroll
        for (u32 i = 0; i < 32; i++) x.values[i] = 32 * group + i < cols ? token[32 * group + i] : 0;
        return x;
    }
};

struct F32 : FloatType<F32> {
    static INLINE float weight(const u32* row, u32 i) { return __uint_as_float(row[8 * i]); }
};

struct F16 : FloatType<F16> {
    static INLINE float weight(const u32* row, u32 i) { return from_half(row[i / 2 * 8] >> i % 2 * 16); }
};

struct BF16 : FloatType<BF16> {
    static INLINE float weight(const u32* row, u32 i) { return __uint_as_float(row[i / 2 * 8] >> i % 2 * 16 << 16); }
};

