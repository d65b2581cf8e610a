// Which queries a block of attention takes, and what they see.
//
// Both kernels go through consecutive *places*. A place is a position, unless attention is SPARSE: a block then takes
// only one token, whose places are the positions of its chosen pools and of its unfinished one, without the gaps.

// What both kernels take after `HEAD_PARAMETERS`. With `partials`, results go there, to be merged. `rotated_queries`
// are halves, which `store_kv` writes for the tensor cores alone. A pool has 2^`pool_bits` tokens.
#define ATTEND_PARAMETERS                                                                                          \
    float* output, u32 output_stride, float* partials, u32 splits, const float* sinks, u32 tokens, u32 window,     \
        u32 first_tile, u32 tiles_per_split, float scale, const u32* rotated_queries, const float* chosen,         \
        u32 chosen_stride, u32 budget, u32 pool_bits
#define SIGHT(row_block)                                                                                          \
    own_sight(row_block, tokens, position, slots, window, first_tile + blockIdx.z * tiles_per_split, tiles_per_split, \
              chosen, chosen_stride, budget, pool_bits)

struct Sight {
    // Query rows are tokens × the heads of one KV head. Those from `rows_end` on repeat the last, and are not stored.
    u32 first_row, rows_end;
    // A token's own place is this plus its number.
    u32 token_offset;
    // The block's tiles cover the places from `start` to `end`. None of its queries sees any before `first_seen`.
    u32 start, first_seen, end;
    // `lap` is the latest position in slot 0 that is not after `first_seen`.
    u32 slots, lap;
    const float* chosen;
    u32 budget, pool_bits, complete_pools;

    INLINE u32 token_of(u32 row) const { return min(row, rows_end - 1) / GROUP; }
    INLINE u32 query_head_of(u32 row) const { return blockIdx.y * GROUP + min(row, rows_end - 1) % GROUP; }
    INLINE u32 place_of(u32 row) const { return token_offset + token_of(row); }

    // The row of the cache for a place. One that no query sees takes the nearest that is seen, since the cache may hold
    // anything elsewhere, and even a weight of zero would let a NaN through.
    INLINE u64 stored_row(u32 place) const {
        place = min(max(place, first_seen), end - 1);
        // Before a ring's end the second difference wraps round, to more than any slot.
        if (!SPARSE) return cache_row(blockIdx.y, slots, min(place - lap, place - lap - slots));
        const u32 nth = place >> pool_bits;
        const u32 pool = nth < budget ? min(u32(fmaxf(chosen[nth], 0)), complete_pools - 1) : complete_pools;
        return cache_row(blockIdx.y, slots, (pool << pool_bits) + place - (nth << pool_bits));
    }
};

INLINE Sight own_sight(u32 row_block, u32 tokens, u32 position, u32 slots, u32 window, u32 own_tile, u32 own_tiles,
                       const float* chosen, u32 chosen_stride, u32 budget, u32 pool_bits) {
    Sight sight = {row_block * ROWS, tokens * GROUP, position};
    if (SPARSE) {
        constexpr u32 BLOCKS_PER_TOKEN = (GROUP + ROWS - 1) / ROWS;
        const u32 token = row_block / BLOCKS_PER_TOKEN;
        sight.first_row = token * GROUP + row_block % BLOCKS_PER_TOKEN * ROWS;
        sight.rows_end = (token + 1) * GROUP;
        sight.chosen = chosen + token * chosen_stride;
        sight.budget = budget;
        sight.pool_bits = pool_bits;
        sight.complete_pools = (position + token + 1) >> pool_bits;
        sight.token_offset -= (sight.complete_pools - budget) << pool_bits;
    }
    const u32 earliest = sight.place_of(sight.first_row), latest = sight.place_of(sight.first_row + ROWS - 1);
    sight.first_seen = SPARSE ? 0 : earliest + 1 - min(window, earliest + 1);
    sight.start = max(own_tile, sight.first_seen / TILE) * TILE;
    sight.end = min(latest + 1, (own_tile + own_tiles) * TILE);
    sight.slots = slots;
    sight.lap = sight.first_seen / slots * slots;
    return sight;
}

