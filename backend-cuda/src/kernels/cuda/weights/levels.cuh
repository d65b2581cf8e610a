// The types whose nibbles name one of 16 signed bytes. Those are LEVELS_0 to LEVELS_3, so that looking them up
// touches no memory.

// What the lowest four nibbles stand for.
INLINE u32 look_up(u32 nibbles) {
    const u32 within = nibbles & 0x7777, which_half = 0x3210 | (nibbles & 0x8888) >> 1;
    return __byte_perm(__byte_perm(LEVELS_0, LEVELS_1, within), __byte_perm(LEVELS_2, LEVELS_3, within), which_half);
}

// What the low nibbles of a word's four bytes stand for, or else the high ones.
INLINE u32 four_levels(u32 word, bool low) {
    return __byte_perm(look_up(word), look_up(word >> 16), low ? 0x6420 : 0x7531);
}

// Four of the 32 weights from a byte on, of which the low nibbles of all 16 bytes come first.
INLINE u32 levels(Block block, u32 byte, u32 quad) { return four_levels(block.word(byte + quad % 4 * 4), quad < 4); }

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

// | 4 scales | 4 × 8 bytes |. Each scale has 16 weights, of which the low nibbles of its 8 bytes come first.
struct NVFP4 : QuantisedType<NVFP4, 36, 2, 16> {
    // As `nvfp4_scale` in the back ends' API.
    static INLINE float scale_of(u32 code) {
        const u32 exponent = code >> 3 & 15, fraction = code & 7;
        const u32 in_1024ths = code == 0x7f ? 0 : exponent == 0 ? fraction : (8 + fraction) << (exponent - 1);
        return in_1024ths * (1.0f / 1024);
    }

    static INLINE void describe(Block block, u32 group, Weights& w) {
#pragma unroll
        for (u32 half = 0; half < 2; half++) {
            w.scales[half] = scale_of(block.bits(0, 8, 2 * group + half));
            w.minimums[half] = 0;
        }
    }

    static INLINE u32 quants(Block block, u32 group, u32 quad) {
        return four_levels(block.word(4 + 16 * group + quad / 4 * 8 + quad % 2 * 4), quad % 4 < 2);
    }
};

