// A product with tiled weights. With a routing each row of the output is a use, and meets the matrix in its expert's
// slot. Without one the slots are the heads of a matrix, along the grid's third dimension, each with columns of its own
// in the input and the output.
using Type = WEIGHT_TYPE;

KERNEL(ROUTING_PARAMETERS, const float* __restrict__ input, u32 input_stride, float* __restrict__ output,
       u32 output_stride, const u8* __restrict__ weights, const u8* __restrict__ biases, const u32* batches,
       float scale, u32 slot_bytes, u32 tile_bytes, u32 rows, u32 cols, u32 head_stride, u32 uses, u32 uses_per_input,
       u32 accumulate) {
    const u32 thread = threadIdx.x, head = blockIdx.z, groups = (cols + 31) / 32;
    input += head * head_stride, output += head * rows;
    auto tile_of = [&](u32 slot, u32 row) {
        return reinterpret_cast<const u32*>(weights + u64(slot) * slot_bytes + u64(row / 8) * tile_bytes);
    };
    auto token_of = [&](u32 use) { return input + use / uses_per_input * input_stride; };
    auto store = [&](u32 slot, u32 use, u32 row, float product) {
        if (row >= rows) return;
        if (biases) product += reinterpret_cast<const float*>(biases + u64(slot) * slot_bytes)[row];
        float& out = output[use * output_stride + row];
        out = scale * product + (accumulate ? out : 0.0f);
    };

#if BATCHED
    // One block multiplies 64 rows by a batch of 32 uses. Weights are unpacked once into shared memory, and each
    // thread keeps 4 rows × 4 uses in registers.
    constexpr u32 ROWS = 64, STEP = THREADS / ROWS;
    __shared__ Type::Weights unpacked[STEP][ROWS];
    __shared__ Type::Activations tokens[STEP][BATCH];
    if (batches && blockIdx.y >= batches[0]) return;
    const u32* batch = batches ? batches + 1 + blockIdx.y * (2 + BATCH) : nullptr;
    const u32 slot = batch ? batch[0] : head, size = batch ? batch[1] : min(BATCH, uses - blockIdx.y * BATCH);
    auto use_of = [&](u32 member) { return batch ? batch[2 + member] : blockIdx.y * BATCH + member; };

    // To load, a thread takes one group of one row, and of one use. Beyond the last it repeats that one.
    const u32 row = min(ROWS * blockIdx.x + thread % ROWS, rows - 1);
    const u32* tile = tile_of(slot, row);
    const float* token = token_of(use_of(min(thread % BATCH, size - 1)));
    const u32 own_rows = thread % 16, own_uses = thread / 16 * 4;
    float sums[4][4] = {};
    for (u32 first = 0; first < groups; first += STEP) {
        const u32 count = min(STEP, groups - first), w = thread / ROWS, x = thread / BATCH;
        if (w < count) unpacked[w][thread % ROWS] = Type::unpack(tile, row % 8, first + w, cols);
        if (x < count) tokens[x][thread % BATCH] = Type::activations(token, first + x, cols);
        __syncthreads();
        for (u32 group = 0; group < count && own_uses < size; group++) {
#pragma unroll
            for (u32 i = 0; i < 16; i++)
                sums[i / 4][i % 4] += dot(unpacked[group][own_rows + i / 4 * 16], tokens[group][own_uses + i % 4]);
        }
        __syncthreads();
    }
#pragma unroll
    for (u32 i = 0; i < 16; i++) {
        if (own_uses + i % 4 < size)
            store(slot, use_of(own_uses + i % 4), ROWS * blockIdx.x + own_rows + i / 4 * 16, sums[i / 4][i % 4]);
    }
#else
    // One block multiplies one tile by one use: 8 rows, each shared among 16 threads.
    __shared__ float partial[THREADS];
    const Routing routing = ROUTING;
    const u32 use = blockIdx.y, slot = chosen ? routing.slot(routing.expert(use)) : head;
    if (slot == ABSENT) return;
    const u32* tile = tile_of(slot, 8 * blockIdx.x);
    float sum = 0;
    for (u32 group = thread / 8; group < groups; group += THREADS / 8)
        sum += dot(Type::unpack(tile, thread % 8, group, cols), Type::activations(token_of(use), group, cols));
    partial[thread] = sum;
    __syncthreads();
    if (thread < 8) {
        for (u32 other = thread + 8; other < THREADS; other += 8) sum += partial[other];
        store(slot, use, 8 * blockIdx.x + thread, sum);
    }
#endif
}
