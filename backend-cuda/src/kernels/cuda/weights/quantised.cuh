// One row's view of a block of a tile.
struct Block {
    const u8* start;
    u32 row;

    // The word, the lone half and the lone byte that lie at these bytes of the file's block.
    INLINE u32 word(u32 byte) const { return reinterpret_cast<const u32*>(start + 8 * byte)[row]; }
    INLINE float half(u32 byte) const { return from_half(reinterpret_cast<const u16*>(start + 8 * byte)[row]); }
    INLINE u32 lone(u32 byte) const { return start[8 * byte + row]; }

    // Of the fields of `count` bits that start at a word, the `index`th. None straddles two words.
    INLINE u32 bits(u32 byte, u32 count, u32 index) const {
        return word(byte + index * count / 32 * 4) >> index * count % 32 & ~0u >> (32 - count);
    }
};

// In every byte, the `count` bits from bit `from` on.
INLINE u32 field(u32 word, u32 from, u32 count) { return word >> from & 0x01010101u * ((1u << count) - 1); }

// The lowest four bits, one to a byte.
INLINE u32 spread(u32 bits) { return (bits & 15) * 0x00204081u & 0x01010101u; }

// A type whose blocks have BYTES bytes and GROUPS groups of 32 weights, of which SCALED_TOGETHER share a scale. Its
// `describe` sets a group's scales and minimums, and its `quants` gives four of a group's quants.
template <class Type, u32 BYTES, u32 GROUPS, u32 SCALED_TOGETHER = 32>
struct QuantisedType {
    using Weights = QuantisedWeights;
    using Activations = QuantisedActivations;
    static constexpr u32 BLOCK_GROUPS = GROUPS;
    static constexpr bool HAS_TWO_SCALES = SCALED_TOGETHER == 16;

    static INLINE Block block_of(const u32* tile, u32 row, u32 group) {
        return Block{reinterpret_cast<const u8*>(tile) + group / GROUPS * 8 * BYTES, row};
    }

    static INLINE Weights unpack(const u32* tile, u32 row, u32 group, u32) {
        const Block block = block_of(tile, row, group);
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
