// The types whose nibbles name one of 16 signed bytes. Those are LEVELS_0 to LEVELS_3, so that looking them up
// touches no memory.

// What the lowest four nibbles stand for.
INLINE u32 look_up(u32 nibbles) {
    const u32 within = nibbles & 0x7777, which_half = 0x3210 | (nibbles & 0x8888) >> 1;
    return __byte_perm(__byte_perm(LEVELS_0, LEVELS_1, within), __byte_perm(LEVELS_2, LEVELS_3, within), which_half);
}

// Four of the 32 weights from a byte on, of which the low nibbles of all 16 bytes come first.
INLINE u32 levels(Block block, u32 byte, u32 quad) {
    const u32 word = block.word(byte + quad % 4 * 4);
    return __byte_perm(look_up(word), look_up(word >> 16), quad < 4 ? 0x6420 : 0x7531);
}

struct IQ4_NL : QuantisedType<IQ4_NL, 18, 1> {
    static INLINE void describe(Block block, u32, Weights& w) { set_both(w, block.half(0), 0); }
    static INLINE u32 quants(Block block, u32, u32 quad) { return levels(block, 2, quad); }
};

struct IQ4_XS : QuantisedType<IQ4_XS, 136, 8> {
    // A half, then the upper two bits of eight scales, then their low nibbles.
    static INLINE void describe(Block block, u32 group, Weights& w) {
        const int scale = block.bits(4, 4, group) | block.bits(0, 2, 8 + group) << 4;
        set_both(w, from_half(block.word(0)) * (scale - 32), 0);
    }

    static INLINE u32 quants(Block block, u32 group, u32 quad) { return levels(block, 8 + 16 * group, quad); }
};

struct MXFP4 : QuantisedType<MXFP4, 17, 1> {
    // 2^(exponent − 128), of which the least two are subnormal.
    static INLINE void describe(Block block, u32, Weights& w) {
        const u32 exponent = block.lone(0);
        set_both(w, __uint_as_float(exponent < 2 ? (exponent + 1) << 21 : (exponent - 1) << 23), 0);
    }

    static INLINE u32 quants(Block block, u32, u32 quad) { return levels(block, 1, quad); }
};

