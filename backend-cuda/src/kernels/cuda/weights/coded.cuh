// The types whose weights come in fours or eights from CODEBOOK, which has a byte for each weight.

INLINE u32 half_of_entry(u32 entry, u32 quad) { return u64(CODEBOOK[entry]) >> quad % 2 * 32; }

// The `index`th of a group's bytes, where each group has `count` of them from a byte on.
INLINE u32 own_byte(Block block, u32 byte, u32 count, u32 group, u32 index) {
    return block.bits(byte + count * group, 8, index);
}

// Negates the bytes that the lowest four bits name. No level is zero, so nothing carries.
INLINE u32 with_signs(u32 four, u32 signs) { return (four ^ 255 * spread(signs)) + spread(signs); }

// An even number of each eight weights are negative, so only seven signs are stored.
INLINE u32 even_signs(u32 seven, u32 quad) { return ((seven & 127) | __popc(seven & 127) << 7) >> quad % 2 * 4; }

// Scales are odd numbers of some unit, one for each 16 weights.
INLINE void set_odd(QuantisedWeights& w, float unit, u32 first, u32 second, float offset) {
    w.scales[0] = unit * (2 * first + 1), w.scales[1] = unit * (2 * second + 1);
    w.minimums[0] = offset ? offset * w.scales[0] : 0, w.minimums[1] = offset ? offset * w.scales[1] : 0;
}

// Entries, their ninth bits, signs and scales.
struct IQ3_S : QuantisedType<IQ3_S, 110, 8> {
    static INLINE void describe(Block block, u32 group, Weights& w) {
        const u32 scale = block.bits(106, 4, group);
        set_odd(w, block.half(0), scale, scale, 0);
    }

    static INLINE u32 quants(Block block, u32 group, u32 quad) {
        const u32 entry = own_byte(block, 2, 8, group, quad) | (block.bits(66, 8, group) >> quad & 1) << 8;
        return with_signs(CODEBOOK[entry], block.word(74 + 4 * group) >> 4 * quad);
    }
};

// Entries, then for each group a word with four times seven signs and a scale.
struct IQ3_XXS : QuantisedType<IQ3_XXS, 98, 8> {
    static INLINE void describe(Block block, u32 group, Weights& w) {
        const u32 scale = block.word(66 + 4 * group) >> 28;
        set_odd(w, block.half(0) / 4, scale, scale, 0);
    }

    static INLINE u32 quants(Block block, u32 group, u32 quad) {
        const u32 signs = even_signs(block.word(66 + 4 * group) >> quad / 2 * 7, quad);
        return with_signs(CODEBOOK[own_byte(block, 2, 8, group, quad)], signs);
    }
};

// Entries, signs, the entries' upper two bits, and scales.
struct IQ2_S : QuantisedType<IQ2_S, 82, 8, 16> {
    static INLINE void describe(Block block, u32 group, Weights& w) {
        const u32 scales = block.bits(74, 8, group);
        set_odd(w, block.half(0) / 8, scales & 15, scales >> 4, 0);
    }

    static INLINE u32 quants(Block block, u32 group, u32 quad) {
        const u32 entry = own_byte(block, 2, 4, group, quad / 2) | (block.bits(66, 8, group) >> quad / 2 * 2 & 3) << 8;
        return with_signs(half_of_entry(entry, quad), block.word(34 + 4 * group) >> 4 * quad);
    }
};

// 9-bit entries, each with its seven signs, then scales.
struct IQ2_XS : QuantisedType<IQ2_XS, 74, 8, 16> {
    static INLINE void describe(Block block, u32 group, Weights& w) {
        const u32 scales = block.bits(66, 8, group);
        set_odd(w, block.half(0) / 8, scales & 15, scales >> 4, 0);
    }

    static INLINE u32 quants(Block block, u32 group, u32 quad) {
        const u32 eight = block.bits(2 + 8 * group, 16, quad / 2);
        return with_signs(half_of_entry(eight & 511, quad), even_signs(eight >> 9, quad));
    }
};

// For each group a word of entries, and one with four times seven signs and a scale.
struct IQ2_XXS : QuantisedType<IQ2_XXS, 66, 8> {
    static INLINE void describe(Block block, u32 group, Weights& w) {
        const u32 scale = block.word(6 + 8 * group) >> 28;
        set_odd(w, block.half(0) / 8, scale, scale, 0);
    }

    static INLINE u32 quants(Block block, u32 group, u32 quad) {
        const u32 signs = even_signs(block.word(6 + 8 * group) >> quad / 2 * 7, quad);
        return with_signs(half_of_entry(own_byte(block, 2, 8, group, quad / 2), quad), signs);
    }
};

// Entries, then for each group their upper three bits, a scale and the sign of a shift. The levels are 16 too high.
struct IQ1_S : QuantisedType<IQ1_S, 50, 8> {
    static INLINE void describe(Block block, u32 group, Weights& w) {
        const u32 upper = block.bits(34, 16, group), scale = upper >> 12 & 7;
        set_odd(w, block.half(0) / 8, scale, scale, upper >> 15 ? 17 : 15);
    }

    static INLINE u32 quants(Block block, u32 group, u32 quad) {
        const u32 upper = block.bits(34, 16, group) >> quad / 2 * 3 & 7;
        return half_of_entry(own_byte(block, 2, 4, group, quad / 2) | upper << 8, quad);
    }
};

// Entries, each one's upper three bits with the sign of its shift, and 3-bit scales.
struct IQ1_M : QuantisedType<IQ1_M, 56, 8, 16> {
    // The block's own scale is spread over the nibble that ends each four scales.
    static INLINE void describe(Block block, u32 group, Weights& w) {
        auto ends = [&](u32 byte) { return block.bits(byte, 4, 3) | block.bits(byte, 4, 7) << 4; };
        const u32 scales = block.bits(48, 16, group / 2) >> group % 2 * 6;
        set_odd(w, from_half(ends(48) | ends(52) << 8) / 8, scales & 7, scales >> 3 & 7, 17);
    }

    // A minimum serves 16 weights and a shift only eight, so the minimum shifts all down and the quants some up again.
    static INLINE u32 quants(Block block, u32 group, u32 quad) {
        const u32 upper = block.bits(32, 16, group) >> quad / 2 * 4;
        const u32 entry = own_byte(block, 0, 4, group, quad / 2) | (upper & 7) << 8;
        return half_of_entry(entry, quad) + (upper & 8 ? 0 : 0x02020202u);
    }
};
