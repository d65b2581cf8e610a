// The types with blocks of 32 or 64 evenly spaced weights.

// Four of the 32 nibbles from a byte on, of which the low ones of all 16 bytes come first.
INLINE u32 nibbles(Block block, u32 byte, u32 quad) { return field(block.word(byte + quad % 4 * 4), quad / 4 * 4, 4); }

// The same after a word of fifth bits.
INLINE u32 five_bits(Block block, u32 byte, u32 quad) {
    return nibbles(block, byte + 4, quad) | spread(block.word(byte) >> 4 * quad) << 4;
}

struct Q8_0 : QuantisedType<Q8_0, 34, 1> {
    static INLINE void describe(Block block, u32, Weights& w) { set_both(w, block.half(0), 0); }
    static INLINE u32 quants(Block block, u32, u32 quad) { return block.word(2 + 4 * quad); }
};

struct Q4_0 : QuantisedType<Q4_0, 18, 1> {
    static INLINE void describe(Block block, u32, Weights& w) { set_both(w, block.half(0), 8 * block.half(0)); }
    static INLINE u32 quants(Block block, u32, u32 quad) { return nibbles(block, 2, quad); }
};

struct Q4_1 : QuantisedType<Q4_1, 20, 1> {
    static INLINE void describe(Block block, u32, Weights& w) {
        set_both(w, from_half(block.word(0)), -from_half(block.word(0) >> 16));
    }

    static INLINE u32 quants(Block block, u32, u32 quad) { return nibbles(block, 4, quad); }
};

struct Q5_0 : QuantisedType<Q5_0, 22, 1> {
    static INLINE void describe(Block block, u32, Weights& w) { set_both(w, block.half(0), 16 * block.half(0)); }
    static INLINE u32 quants(Block block, u32, u32 quad) { return five_bits(block, 2, quad); }
};

struct Q5_1 : QuantisedType<Q5_1, 24, 1> {
    static INLINE void describe(Block block, u32 group, Weights& w) { Q4_1::describe(block, group, w); }
    static INLINE u32 quants(Block block, u32, u32 quad) { return five_bits(block, 4, quad); }
};

// A half, then 64 quants of two bits in order, which are offset by 1.
struct Q2_0 : QuantisedType<Q2_0, 18, 2> {
    static INLINE void describe(Block block, u32, Weights& w) { set_both(w, block.half(0), block.half(0)); }

    static INLINE u32 quants(Block block, u32 group, u32 quad) {
        const u32 four = block.bits(2, 8, 8 * group + quad), pairs = (four | four << 12) & 0x000f000f;
        return (pairs | pairs << 6) & 0x03030303;
    }
};

