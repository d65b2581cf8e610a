// Attention on the tensor cores, as in FlashAttention-2. One block takes ROWS query rows (tokens × heads) of one KV
// head through one split of the places, TILE at a time, with a running softmax. Queries, keys, values and softmax
// weights are halves, and all sums are floats.
//
// A warp keeps 16 rows in registers, so a lane has rows g and g + 8 of them (see tensor_cores.cuh). Where their queries
// and sums would not fit, SHARERS warps share the rows. Each then scores a part of the keys' dimensions, adds the
// others' scores to its own, and mixes a part of the values' dimensions.
constexpr u32 SHARERS = WARPS * 16 / ROWS, OWN_DIMS = VALUE_DIM / SHARERS;
// A *step* is the 16 dimensions of a key that one multiplication takes. Sharers take the steps in turns.
constexpr u32 STEPS = DIM / 16, OWN_STEPS = (STEPS + SHARERS - 1) / SHARERS;
// The steps of its queries that a warp keeps in registers. It reads any others again for each tile, from the L1 cache.
// For Turing the assembler needs more registers, and beside long sums it has too few left for them all.
#if __CUDA_ARCH__ >= 800
constexpr u32 KEPT_STEPS = OWN_STEPS;
#else
constexpr u32 KEPT_STEPS = OWN_DIMS > 128 ? 2 : OWN_STEPS;
#endif
constexpr float LOG2_E = 1.44269504f;

// The same value, which the compiler cannot tell. What follows from it is then worked out again, and not kept in
// registers from an earlier use.
INLINE u32 afresh(u32 value) {
    asm volatile("" : "+r"(value));
    return value;
}

// Each `start_chunk` starts to bring 8 dimensions of a key or a value into shared memory, as halves.
template <u32 DIMS>
INLINE void start_chunk(Chunk* to, F16<DIMS> from, u32 chunk) {
    start_copy(to, reinterpret_cast<const Chunk*>(from.elements) + chunk);
}

template <class Level>
INLINE Chunk widened(float scale, Level level) {
    Chunk halves;
#pragma unroll
    for (u32 i = 0; i < 4; i++) halves.words[i] = pack_halves(scale * level(2 * i), scale * level(2 * i + 1));
    return halves;
}

template <u32 DIMS>
INLINE void start_chunk(Chunk* to, Q8_0<DIMS> from, u32 chunk) {
    struct alignas(8) Eight { u8 quants[8]; };
    const Eight eight = reinterpret_cast<const Eight*>(from.quants)[chunk];
    *to = widened(from.scales[chunk / 4], [&](u32 i) { return eight.quants[i] - 128.0f; });
}

template <u32 DIMS>
INLINE void start_chunk(Chunk* to, Q4_0<DIMS> from, u32 chunk) {
    const u32 nibbles = reinterpret_cast<const u32*>(from.quants)[chunk];
    *to = widened(from_half(from.scales[chunk / 4]), [&](u32 i) { return (nibbles >> 4 * i & 15) - 8.0f; });
}

// A tile of keys or values in shared memory, as halves. A row is padded by one chunk, so that the 8 rows of a fragment
// fall in different banks.
template <class Stored, u32 DIMS>
struct Tile {
    static constexpr u32 CHUNKS = DIMS / 8;
    Chunk rows[TILE][CHUNKS + 1];

    // Starts to bring in the places from `first` on.
    INLINE void start_filling(void* elements, void* scales, const Sight& sight, u32 first) {
        // Kept from tile to tile, or unrolled any further, the turns' addresses would crowd the sums of long values out
        // of the registers.
        const u32 thread = afresh(threadIdx.x);
#pragma unroll 4
        for (u32 turn = 0; turn < (TILE * CHUNKS + THREADS - 1) / THREADS; turn++) {
            const u32 chunk = turn * THREADS + thread, row = chunk / CHUNKS;
            if (TILE * CHUNKS % THREADS != 0 && row >= TILE) break;
            const Stored stored = Stored::at(elements, scales, sight.stored_row(first + row));
            start_chunk(&rows[row][chunk % CHUNKS], stored, chunk % CHUNKS);
        }
    }
};

// The running softmax of one query row. Scores are in units of ln 2, since the hardware raises 2 to a power.
struct Softmax {
    float largest;
    // Of the weights that this lane has seen, which are a quarter of the row's.
    float total;
};

KERNEL(HEAD_PARAMETERS, ATTEND_PARAMETERS) {
    // Values that lie in their keys are read from the tile of keys. There are then two of those, which take turns, and
    // the tile of values is unused.
    __shared__ Tile<Key, DIM> key_tiles[VALUES_IN_KEYS ? 2 : 1];
    __shared__ Tile<Value, VALUES_IN_KEYS ? 8 : VALUE_DIM> value_tile;
    __shared__ Quad shared_scores[SHARERS > 1 ? WARPS : 1][TILE / 8][WARP];
    await_earlier_kernels();
    const u32 lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, g = lane / 4, t = lane % 4;
    const u32 sharer = warp % SHARERS, first_dim = sharer * OWN_DIMS;
    auto step_of = [&](u32 k) { return k * SHARERS + sharer; };
    auto has_step = [&](u32 k) { return STEPS % SHARERS == 0 || step_of(k) < STEPS; };
    // The latest tokens see the most positions, so their blocks go first.
    const Sight sight = SIGHT(SPARSE ? blockIdx.x : (tokens * GROUP - 1) / ROWS - blockIdx.x);
    const u32 warp_row = sight.first_row + warp / SHARERS * 16, end = sight.end;
    // A warp without rows of its own just helps to fill the tiles.
    const bool has_rows = warp_row < sight.rows_end;
    const u32 earliest = sight.place_of(sight.first_row), latest = sight.place_of(sight.first_row + ROWS - 1);

    auto key_tile = [&](u32 first) -> Tile<Key, DIM>& { return key_tiles[VALUES_IN_KEYS ? first / TILE % 2 : 0]; };
    auto start_keys = [&](u32 first) {
        if (first < end) key_tile(first).start_filling(keys, key_scales, sight, first);
    };
    start_keys(sight.start);

    auto read_query = [&](u32 (&fragment)[4], u32 k) {
#pragma unroll
        for (u32 r = 0; r < 2; r++) {
            const u32 row = warp_row + 8 * r + g;
            const u64 nth_query = u64(sight.token_of(row)) * HEADS + sight.query_head_of(row);
            const u32* words = rotated_queries + nth_query * (DIM / 2);
            fragment[r] = words[8 * step_of(k) + t];
            fragment[2 + r] = words[8 * step_of(k) + 4 + t];
        }
    };
    u32 query[OWN_STEPS][4] = {};
#pragma unroll
    for (u32 k = 0; k < KEPT_STEPS; k++)
        if (has_step(k)) read_query(query[k], k);

    u32 places[2];
    Softmax softmax[2];
#pragma unroll
    for (u32 r = 0; r < 2; r++) {
        const u32 row = warp_row + 8 * r + g;
        places[r] = sight.place_of(row);
        // A sink is a score without a value, which the first split has already seen.
        const bool is_sunk = sinks && blockIdx.z == 0;
        softmax[r].largest = is_sunk ? fmaxf(LOG2_E * sinks[sight.query_head_of(row)], LOWEST_SCORE) : LOWEST_SCORE;
        softmax[r].total = is_sunk && t == 0;
    }

    // Values arrive while the keys are scored, and the next keys while the values are mixed.
    float sums[OWN_DIMS / 8][4] = {};
    for (u32 first = sight.start; first < end; first += TILE) {
        finish_copies();
        __syncthreads();
        if (VALUES_IN_KEYS) {
            start_keys(first + TILE);
        } else {
            value_tile.start_filling(values, value_scales, sight, first);
        }
        float scores[TILE / 8][4] = {};
        if (has_rows) {
#pragma unroll
            for (u32 k = 0; k < OWN_STEPS; k++) {
                if (!has_step(k)) break;
                if (k >= KEPT_STEPS) read_query(query[k], k);
                const u32 chunk = 2 * step_of(k) + lane / 8 % 2;
#pragma unroll
                for (u32 eight = 0; eight < TILE / 8; eight += 2) {
                    u32 b[4];
                    load_fragments(b, &key_tile(first).rows[8 * eight + lane / 16 * 8 + lane % 8][chunk]);
                    multiply_halves(scores[eight], query[k], b[0], b[1]);
                    multiply_halves(scores[eight + 1], query[k], b[2], b[3]);
                }
            }
        }
        if constexpr (SHARERS > 1) {
#pragma unroll
            for (u32 i = 0; i < TILE / 2; i++) shared_scores[warp][i / 4][lane].values[i % 4] = scores[i / 4][i % 4];
        }
        if (!VALUES_IN_KEYS) finish_copies();
        __syncthreads();
        if (!VALUES_IN_KEYS) start_keys(first + TILE);
        if (!has_rows) continue;

        // All sharers add in the same order, and so get the same softmax to the bit.
        if constexpr (SHARERS > 1) {
#pragma unroll
            for (u32 i = 0; i < TILE / 2; i++) {
                float score = 0;
#pragma unroll
                for (u32 other = 0; other < SHARERS; other++)
                    score += shared_scores[warp - sharer + other][i / 4][lane].values[i % 4];
                scores[i / 4][i % 4] = score;
            }
        }

        const bool is_all_seen = first + TILE <= earliest + 1 && latest - first < window;
#pragma unroll
        for (u32 r = 0; r < 2; r++) {
            float largest = softmax[r].largest;
#pragma unroll
            for (u32 i = 0; i < TILE / 4; i++) {
                float& score = scores[i / 2][2 * r + i % 2];
                score *= LOG2_E * scale;
                // The age of a later place wraps round, to more than any window.
                const u32 age = places[r] - (first + i / 2 * 8 + 2 * t + i % 2);
                if (!is_all_seen && age >= window) score = HIDDEN_SCORE;
                largest = fmaxf(largest, score);
            }
            largest = largest_of_lanes<4>(largest);
            const float correction = quick_exp2(softmax[r].largest - largest);
            softmax[r].largest = largest;
            softmax[r].total *= correction;
#pragma unroll
            for (u32 i = 0; i < TILE / 4; i++) {
                float& score = scores[i / 2][2 * r + i % 2];
                score = quick_exp2(score - largest);
                softmax[r].total += score;
            }
#pragma unroll
            for (u32 i = 0; i < OWN_DIMS / 4; i++) sums[i / 2][2 * r + i % 2] *= correction;
        }

#pragma unroll
        for (u32 k = 0; k < TILE / 16; k++) {
            // Two fragments of sums lie in the registers just as one fragment of halves must.
            const float(&left)[4] = scores[2 * k], (&right)[4] = scores[2 * k + 1];
            const u32 weights[4] = {pack_halves(left[0], left[1]), pack_halves(left[2], left[3]),
                                    pack_halves(right[0], right[1]), pack_halves(right[2], right[3])};
            const u32 row = 16 * k + lane % 16;
            const Chunk* value = VALUES_IN_KEYS ? key_tile(first).rows[row] + VALUE_START / 8 : value_tile.rows[row];
#pragma unroll
            for (u32 eight = 0; eight < OWN_DIMS / 8; eight += 2) {
                u32 b[4];
                load_transposed_fragments(b, value + first_dim / 8 + eight + lane / 16);
                multiply_halves(sums[eight], weights, b[0], b[1]);
                multiply_halves(sums[eight + 1], weights, b[2], b[3]);
            }
        }
    }

    const float totals[2] = {sum_of_lanes<4>(softmax[0].total), sum_of_lanes<4>(softmax[1].total)};
#pragma unroll
    for (u32 r = 0; r < 2; r++) {
        const u32 row = afresh(warp_row + g) + 8 * r;
        const u32 token = sight.token_of(row), query_head = sight.query_head_of(row);
        if (row >= sight.rows_end) continue;
        const u32 part = ((token * HEADS + query_head) * splits + blockIdx.z) * PARTIAL;
        float* out = partials ? partials + part : output + token * output_stride + query_head * VALUE_DIM;
        const float factor = partials ? 1 : 1 / totals[r];
#pragma unroll
        for (u32 i = 0; i < OWN_DIMS / 4; i++)
            out[first_dim + i / 2 * 8 + 2 * t + i % 2] = factor * sums[i / 2][2 * r + i % 2];
        if (partials && first_dim == 0 && t == 0) {
            out[VALUE_DIM] = softmax[r].largest / LOG2_E;
            out[VALUE_DIM + 1] = totals[r];
        }
    }
}
