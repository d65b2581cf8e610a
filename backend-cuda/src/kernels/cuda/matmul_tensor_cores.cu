// A batched product of quantised weights on the tensor cores. One block multiplies ROWS rows by one batch, four groups
// at a step, and each warp takes four tiles of those rows.
//
// A tile's layout is that of a fragment: lane 4g + t needs quads t and t + 4 of row g, and the 32 lanes find those in
// neighbouring words. So weights go from global memory straight into registers, and only activations are shared.
constexpr u32 STEP_GROUPS = 4, TILES = ROWS / WARPS / 8;
static_assert(TILES == WARP / 8, "eight lanes prefetch for each tile");
// The members that one `load_fragments` serves. Such runs beyond the batch's size are skipped.
constexpr u32 RUN = 16;

// Integer sums start from the bits of this float. Read as a float, such a sum is then exactly OFFSET + the products,
// which spares a conversion: those run at a fraction of the rate of multiplications.
constexpr float OFFSET = 12582912;
constexpr int OFFSET_BITS = 0x4b400000;

// What a lane holds of one step's weights.
struct StepWeights {
    u32 quants[STEP_GROUPS][TILES][2];
    // The four lanes of a row each work out the scales and minimums of one group.
    QuantisedWeights described[TILES];
};

// The scale and the minimum of 16 or 32 weights of a row.
struct Scaling {
    float scale, minimum;

    // Adds their product with as many activations, which have a scale and a sum. A scale has at most 22 significant
    // bits, so its product with OFFSET is exact, and the first `fmaf` rounds only the true result.
    INLINE float add(float total, int offset_sum, float activations_scale, float activations_sum) const {
        const float scaled = fmaf(__uint_as_float(offset_sum), scale, -OFFSET * scale);
        return fmaf(-minimum, activations_sum, fmaf(scaled, activations_scale, total));
    }
};

// Adds one group's products to a fragment of totals, which is two tiles by 8 members. Each argument has two of a kind:
// the tiles' quants and scalings, the halves of the members' quants, and the members whose totals this lane holds.
INLINE void multiply_group(float (&totals)[4], const u32 (*quants)[2], const Scaling (*scalings)[2],
                           const u32* member_quants, const QuantisedActivations* own_members) {
    const u32 *top = quants[0], *bottom = quants[1];
#pragma unroll
    for (u32 half = 0; half < (Type::HAS_TWO_SCALES ? 2 : 1); half++) {
        int sums[4] = {OFFSET_BITS, OFFSET_BITS, OFFSET_BITS, OFFSET_BITS};
        if (Type::HAS_TWO_SCALES) {
            multiply_16_bytes(sums, top[half], bottom[half], member_quants[half]);
        } else {
            multiply_32_bytes(sums, {top[0], bottom[0], top[1], bottom[1]}, member_quants[0], member_quants[1]);
        }
#pragma unroll
        for (u32 i = 0; i < 4; i++) {
            const QuantisedActivations& member = own_members[i % 2];
            const float member_sum = Type::HAS_TWO_SCALES ? member.sums[half] : member.sum;
            totals[i] = scalings[i / 2][half].add(totals[i], sums[i], member.scale, member_sum);
        }
    }
}

// Left to itself, the assembler aims at three blocks, and spills registers for some types.
KERNEL_WITH_ROOM_FOR(2)(PRODUCT_PARAMETERS, BATCH_PARAMETERS) {
    // Two steps' worth: one is filled while the other is read. Padded, so that a member's groups fall in different banks.
    __shared__ QuantisedActivations staged[2][STEP_GROUPS][BATCH + 2];
    await_earlier_kernels();
    const Product product = PRODUCT;
    const OwnBatch batch = OWN_BATCH;
    if (batch.size == 0) return;

    const u32 lane = threadIdx.x % WARP, g = lane / 4, t = lane % 4, groups = cols / 32;
    const u32 first_row = ROWS * blockIdx.x + threadIdx.x / WARP * TILES * 8;
    const u32* tiles[TILES];
#pragma unroll
    for (u32 tile = 0; tile < TILES; tile++) tiles[tile] = product.tile(batch.slot, first_row + 8 * tile);
    // A row of small blocks may end within a step. The last group is then read again, and meets scales of zero.
    constexpr bool HAS_WHOLE_STEPS = Type::BLOCK_GROUPS % STEP_GROUPS == 0;
    auto existing = [&](u32 group) { return HAS_WHOLE_STEPS ? group : min(group, groups - 1); };

    // Four neighbouring lanes copy the four groups of one member. Beyond the last they repeat it.
    constexpr u32 COPIED_AT_ONCE = THREADS / STEP_GROUPS, CHUNKS = sizeof(QuantisedActivations) / sizeof(Chunk);
    const Chunk* members[BATCH / COPIED_AT_ONCE];
#pragma unroll
    for (u32 turn = 0; turn < BATCH / COPIED_AT_ONCE; turn++) {
        const u32 member = min(turn * COPIED_AT_ONCE + threadIdx.x / STEP_GROUPS, batch.size - 1);
        members[turn] = reinterpret_cast<const Chunk*>(batch.input_of(member));
    }
    auto stage_activations = [&](u32 step) {
#pragma unroll
        for (u32 turn = 0; turn < BATCH / COPIED_AT_ONCE; turn++) {
            if (turn * COPIED_AT_ONCE >= batch.size) break;
            auto* to = reinterpret_cast<Chunk*>(&staged[step % 2][t][turn * COPIED_AT_ONCE + threadIdx.x / STEP_GROUPS]);
            const Chunk* from = members[turn] + CHUNKS * existing(STEP_GROUPS * step + t);
#pragma unroll
            for (u32 chunk = 0; chunk < CHUNKS; chunk++) start_copy(to + chunk, from + chunk);
        }
    };
    auto read_weights = [&](u32 step) {
        StepWeights w;
#pragma unroll
        for (u32 tile = 0; tile < TILES; tile++) {
#pragma unroll
            for (u32 nth = 0; nth < STEP_GROUPS; nth++) {
                const u32 group = existing(STEP_GROUPS * step + nth);
                const Block block = Type::block_of(tiles[tile], g, group);
                w.quants[nth][tile][0] = Type::quants(block, group % Type::BLOCK_GROUPS, t);
                w.quants[nth][tile][1] = Type::quants(block, group % Type::BLOCK_GROUPS, t + 4);
            }
            const u32 wanted = STEP_GROUPS * step + t, group = existing(wanted);
            Type::describe(Type::block_of(tiles[tile], g, group), group % Type::BLOCK_GROUPS, w.described[tile]);
            if (group != wanted) set_both(w.described[tile], 0, 0);
        }
        return w;
    };

    // For each pair of tiles and each 8 members, a fragment of sums.
    float totals[TILES / 2][BATCH / 8][4] = {};
    const u32 steps = (groups + STEP_GROUPS - 1) / STEP_GROUPS;
    stage_activations(0);
    for (u32 step = 0; step < steps; step++) {
        // Lane 8i + j fetches, for the ith tile, the jth part of what is read two steps on.
        const u32 step_bytes = tile_bytes / steps, ahead = (step + 2) * step_bytes + lane % 8 * (step_bytes / 8);
        if (ahead < tile_bytes)
            prefetch(reinterpret_cast<const u8*>(product.tile(batch.slot, first_row + lane / 8 * 8)) + ahead);
        const StepWeights w = read_weights(step);
        finish_copies();
        __syncthreads();
        if (step + 1 < steps) stage_activations(step + 1);

#pragma unroll
        for (u32 nth = 0; nth < STEP_GROUPS; nth++) {
            Scaling scalings[TILES][2];
#pragma unroll
            for (u32 tile = 0; tile < TILES; tile++) {
#pragma unroll
                for (u32 half = 0; half < (Type::HAS_TWO_SCALES ? 2 : 1); half++) {
                    scalings[tile][half].scale = __shfl_sync(WHOLE_WARP, w.described[tile].scales[half], 4 * g + nth);
                    scalings[tile][half].minimum =
                        __shfl_sync(WHOLE_WARP, w.described[tile].minimums[half], 4 * g + nth);
                }
            }
            const QuantisedActivations* activations = staged[step % 2][nth];
#pragma unroll
            for (u32 first = 0; first < BATCH; first += RUN) {
                if (first >= batch.size) break;
                // The first and the last 16 quants of 8 members, and the same of the next 8.
                u32 b[4];
                load_fragments(b, activations[first + lane / 16 * 8 + lane % 8].quants + lane / 8 % 2 * 4);
#pragma unroll
                for (u32 eight = 0; eight < 2; eight++) {
                    const QuantisedActivations* own_members = activations + first + 8 * eight + 2 * t;
#pragma unroll
                    for (u32 upper = 0; upper < TILES; upper += 2)
                        multiply_group(totals[upper / 2][first / 8 + eight], w.quants[nth] + upper, scalings + upper,
                                       b + 2 * eight, own_members);
                }
            }
        }
    }

    float row_factors[TILES];
#pragma unroll
    for (u32 tile = 0; tile < TILES; tile++) row_factors[tile] = product.factor(batch.slot, first_row + 8 * tile + g);
    // A member's bases are all read before any result is stored, so that those reads overlap.
#pragma unroll
    for (u32 eight = 0; eight < BATCH / 8; eight++) {
#pragma unroll
        for (u32 second = 0; second < 2; second++) {
            const u32 member = 8 * eight + 2 * t + second, output_row = batch.first_row + member;
            if (member >= batch.size) continue;
            float bases[TILES];
#pragma unroll
            for (u32 tile = 0; tile < TILES; tile++)
                bases[tile] = product.base(batch.slot, output_row, first_row + 8 * tile + g);
#pragma unroll
            for (u32 tile = 0; tile < TILES; tile++)
                product.store(output_row, first_row + 8 * tile + g,
                              row_factors[tile] * totals[tile / 2][eight][tile % 2 * 2 + second] + bases[tile]);
        }
    }
}
