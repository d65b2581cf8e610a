// Each weight type unpacks one group of 32 weights of one row of a tile. Word w of a block of row r is at 8w + r, so
// neighbouring threads read neighbouring words.

// weight = scale × quant − minimum, with signed quants, and a scale and a minimum for each 16.
struct alignas(16) QuantisedWeights { int quants[8]; float scales[2], minimums[2]; };
// With the sum of each 16, already scaled.
struct alignas(16) QuantisedActivations { int quants[8]; float scale, sums[2], unused; };
// Padded, so that neighbours in shared memory fall in different banks.
struct alignas(16) Floats { float values[32], unused[4]; };

INLINE float dot(const QuantisedWeights& w, const QuantisedActivations& x) {
    int sums[2] = {0, 0};
#pragma unroll
    for (u32 quad = 0; quad < 8; quad++) sums[quad / 4] = __dp4a(w.quants[quad], x.quants[quad], sums[quad / 4]);
    float product = x.scale * (w.scales[0] * sums[0] + w.scales[1] * sums[1]);
    return product - w.minimums[0] * x.sums[0] - w.minimums[1] * x.sums[1];
}

INLINE float dot(const Floats& w, const Floats& x) {
    float sum = 0;
#pragma unroll
    for (u32 i = 0; i < 32; i++) sum += w.values[i] * x.values[i];
    return sum;
}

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

// One row's view of a block of a tile.
struct Block {
    const u8* start;
    u32 row;

    // The word and the lone half that lie at these bytes of the file's block.
    INLINE u32 word(u32 byte) const { return reinterpret_cast<const u32*>(start + 8 * byte)[row]; }
    INLINE float half(u32 byte) const { return from_half(reinterpret_cast<const u16*>(start + 8 * byte)[row]); }
};

// In every byte, the `count` bits from bit `from` on.
INLINE u32 field(u32 word, u32 from, u32 count) { return word >> from & 0x01010101u * ((1u << count) - 1); }

// `describe` sets a group's scales and minimums, and `quants` gives four of its quants.
template <class Type, u32 BYTES, u32 GROUPS>
struct QuantisedType {
    using Weights = QuantisedWeights;
    using Activations = QuantisedActivations;

    static INLINE Weights unpack(const u32* tile, u32 row, u32 group, u32) {
        const Block block{reinterpret_cast<const u8*>(tile) + group / GROUPS * 8 * BYTES, row};
        Weights w;
        Type::describe(block, group % GROUPS, w);
#pragma unroll
        for (u32 quad = 0; quad < 8; quad++) w.quants[quad] = Type::quants(block, group % GROUPS, quad);
        return w;
    }

    static INLINE Activations activations(const float* token, u32 group, u32) {
        return reinterpret_cast<const Activations*>(token)[group];
    }
};

INLINE void set_both(QuantisedWeights& w, float scale, float minimum) {
    w.scales[0] = w.scales[1] = scale, w.minimums[0] = w.minimums[1] = minimum;
}

struct Q8_0 : QuantisedType<Q8_0, 34, 1> {
    static INLINE void describe(Block block, u32, Weights& w) { set_both(w, block.half(0), 0); }
    static INLINE u32 quants(Block block, u32, u32 quad) { return block.word(2 + 4 * quad); }
};

struct Q4_0 : QuantisedType<Q4_0, 18, 1> {
    static INLINE void describe(Block block, u32, Weights& w) { set_both(w, block.half(0), 8 * block.half(0)); }
    static INLINE u32 quants(Block block, u32, u32 quad) { return field(block.word(2 + quad % 4 * 4), quad / 4 * 4, 4); }
};

struct Q4_K : QuantisedType<Q4_K, 144, 8> {
    // Two halves, then eight 6-bit scales and eight 6-bit minimums.
    static INLINE void describe(Block block, u32 group, Weights& w) {
        auto six_bits = [&](u32 which) {
            u32 first = block.word(4 + 4 * which);
            u32 last = field(block.word(12), 4 * which, 4) | field(first, 6, 2) << 4;
            return (group < 4 ? first : last) >> group % 4 * 8 & 63;
        };
        set_both(w, from_half(block.word(0)) * six_bits(0), from_half(block.word(0) >> 16) * six_bits(1));
    }

    static INLINE u32 quants(Block block, u32 group, u32 quad) {
        return field(block.word(16 + group / 2 * 32 + 4 * quad), group % 2 * 4, 4);
    }
};

struct Q5_K : QuantisedType<Q5_K, 176, 8> {
    static INLINE void describe(Block block, u32 group, Weights& w) { Q4_K::describe(block, group, w); }

    static INLINE u32 quants(Block block, u32 group, u32 quad) {
        u32 low = field(block.word(48 + group / 2 * 32 + 4 * quad), group % 2 * 4, 4);
        return low | field(block.word(16 + 4 * quad), group, 1) << 4;
    }
};

struct Q6_K : QuantisedType<Q6_K, 210, 8> {
    static INLINE void describe(Block block, u32 group, Weights& w) {
        for (u32 i = 0; i < 2; i++) {
            w.scales[i] = block.half(208) * (signed char)(block.word(192 + group / 2 * 4) >> (group % 2 * 16 + 8 * i));
            w.minimums[i] = 32 * w.scales[i];
        }
    }

    static INLINE u32 quants(Block block, u32 group, u32 quad) {
        u32 low = field(block.word(group / 4 * 64 + group % 2 * 32 + 4 * quad), group % 4 / 2 * 4, 4);
        return low | field(block.word(128 + group / 4 * 32 + 4 * quad), group % 4 * 2, 2) << 4;
    }
};

