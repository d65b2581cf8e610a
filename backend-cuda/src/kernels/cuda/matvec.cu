// A product with one row of input for each block, which is bound by reading the weights. `tile_warps` warps share each
// tile: a lane takes one of its 8 rows, and every (4 × tile_warps)th group. The block rounds the activations itself,
// a stretch at a time, which costs less than a kernel of their own would.
constexpr u32 STRETCH_GROUPS = 128;
// Each thread prefetches this much of the start of its tile.
constexpr u32 PREFETCHED_BYTES = 64;

// Left to itself, the assembler aims at five blocks, and spills registers for some types.
KERNEL_WITH_ROOM_FOR(4)(PRODUCT_PARAMETERS, ROUTING_PARAMETERS, HIT_PARAMETERS, INPUT_PARAMETERS, u32 uses_per_input,
                        u32 tile_warps) {
    __shared__ Type::Activations activations[STRETCH_GROUPS];
    __shared__ float warp_sums[WARPS][8];
    const Product product = PRODUCT;
    const Routing routing = ROUTING;
    const Hits hits = HITS;
    const u32 thread = threadIdx.x, warp = thread / WARP, tile_thread = thread % (WARP * tile_warps);
    const u32 row = 8 * (blockIdx.x * (WARPS / tile_warps) + warp / tile_warps) + thread % 8;
    const u32 groups = (cols + 31) / 32;

    // The start of the tile is on its way while the activations are rounded. Unless the slot must be read from the
    // routing, it need not even wait for the kernel that makes the activations.
    const bool reads_routing = chosen && !hits.are_given();
    Use own = hits.are_given() ? hits.nth(blockIdx.y) : Use{blockIdx.y, blockIdx.z};
    if (reads_routing) {
        await_earlier_kernels();
        own.slot = routing.slot(routing.expert(own.number / top_k, own.number % top_k));
        if (own.slot == ABSENT) return;
    }
    const u32 use = own.number, slot = own.slot;
    const u32* tile = product.tile(slot, row);
    const u32 own_bytes = tile_thread * PREFETCHED_BYTES;
    if (own_bytes < tile_bytes) prefetch(reinterpret_cast<const u8*>(tile) + own_bytes);
    if (!reads_routing) await_earlier_kernels();

    const float base = tile_thread < 8 ? product.base(slot, use, row) : 0;
    const float factor = product.factor(slot, row);
    input += use / uses_per_input * input_stride + blockIdx.z * cols;
    float sum = 0;
    for (u32 first = 0; first < groups; first += STRETCH_GROUPS) {
        const u32 count = min(STRETCH_GROUPS, groups - first);
        if (first > 0) __syncthreads();
        // Two turns at a time, so that their reads overlap.
        constexpr u32 TURN_GROUPS = THREADS / GROUP_LANES;
        for (u32 start = 0; start < count; start += 2 * TURN_GROUPS) {
            Quad quads[2];
#pragma unroll
            for (u32 turn = 0; turn < 2; turn++) {
                const u32 column = 32 * (first + start + turn * TURN_GROUPS) + 4 * thread;
                quads[turn] = column < cols ? read_quad(input + column, up_offset, GATING) : Quad{};
            }
#pragma unroll
            for (u32 turn = 0; turn < 2; turn++)
                put_quad(activations + start + turn * TURN_GROUPS + thread / GROUP_LANES, quads[turn]);
        }
        __syncthreads();
#pragma unroll 2
        for (u32 group = tile_thread / 8; group < count; group += 4 * tile_warps)
            sum += dot(Type::unpack(tile, thread % 8, first + group, cols), activations[group]);
    }

    sum += __shfl_xor_sync(WHOLE_WARP, sum, 8);
    sum += __shfl_xor_sync(WHOLE_WARP, sum, 16);
    if (thread % WARP < 8) warp_sums[warp][thread % 8] = sum;
    __syncthreads();
    if (tile_thread >= 8) return;
    for (u32 other = 1; other < tile_warps; other++) sum += warp_sums[warp + other][thread % 8];
    product.store(use, row, factor * sum + base);
}
