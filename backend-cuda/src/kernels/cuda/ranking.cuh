// Ranking without a sort: a thing's place is the number of things that beat it.

// An integer that orders like the float, so that even NaNs give everything a place of its own.
INLINE int key_of(float value) {
    int bits = __float_as_int(value);
    return bits < 0 ? -(bits & 0x7fffffff) : bits;
}

constexpr int BELOW_EVERY_KEY = -0x7fffffff - 1;

INLINE bool beats(int key, u32 id, int other_key, u32 other_id) {
    return key > other_key || (key == other_key && id < other_id);
}

INLINE u32 place_of(u32 id, const int* keys, u32 count) {
    u32 place = 0;
#pragma unroll 16
    for (u32 other = 0; other < count; other++) place += beats(keys[other], other, keys[id], id);
    return place;
}
