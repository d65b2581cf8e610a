// The types with blocks of 256 evenly spaced weights.

// Four of the 256 pairs of bits from a byte on. Four groups share each 32 bytes.
INLINE u32 crumbs(Block block, u32 byte, u32 group, u32 quad) {
    return field(block.word(byte + group / 4 * 32 + 4 * quad), group % 4 * 2, 2);
}

struct Q2_K : QuantisedType<Q2_K, 84, 8, 16> {
    static INLINE void describe(Block block, u32 group, Weights& w) {
        for (u32 i = 0; i < 2; i++) {
            const u32 both = block.bits(0, 16, group) >> 8 * i;
            w.scales[i] = from_half(block.word(80)) * (both & 15);
            w.minimums[i] = from_half(block.word(80) >> 16) * (both >> 4 & 15);
        }
    }

    static INLINE u32 quants(Block block, u32 group, u32 quad) { return crumbs(block, 16, group, quad); }
};

struct Q3_K : QuantisedType<Q3_K, 110, 8, 16> {
    // Sixteen 6-bit scales: their low nibbles in two words, and their upper bits in a third.
    static INLINE void describe(Block block, u32 group, Weights& w) {
        const u32 low = field(block.word(96 + group / 2 % 2 * 4), group / 4 * 4, 4);
        const u32 four = low | field(block.word(104), group / 2 * 2, 2) << 4;
        for (u32 i = 0; i < 2; i++) {
            w.scales[i] = block.half(108) * (int(four >> (group % 2 * 16 + 8 * i) & 63) - 32);
            w.minimums[i] = 4 * w.scales[i];
        }
    }

    static INLINE u32 quants(Block block, u32 group, u32 quad) {
        return crumbs(block, 32, group, quad) | field(block.word(4 * quad), group, 1) << 2;
    }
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

struct Q6_K : QuantisedType<Q6_K, 210, 8, 16> {
    static INLINE void describe(Block block, u32 group, Weights& w) {
        for (u32 i = 0; i < 2; i++) {
            w.scales[i] = block.half(208) * (signed char)(block.word(192 + group / 2 * 4) >> (group % 2 * 16 + 8 * i));
            w.minimums[i] = 32 * w.scales[i];
        }
    }

    static INLINE u32 quants(Block block, u32 group, u32 quad) {
        u32 low = field(block.word(group / 4 * 64 + group % 2 * 32 + 4 * quad), group % 4 / 2 * 4, 4);
        return low | crumbs(block, 128, group, quad) << 4;
    }
};
