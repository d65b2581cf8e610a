// A batched product without tensor cores. One block multiplies ROWS rows by one batch. Weights are unpacked once into
// shared memory, and each thread keeps 4 rows × 4 members of the batch in registers.
constexpr u32 STEP_GROUPS = THREADS / ROWS;

KERNEL(PRODUCT_PARAMETERS, BATCH_PARAMETERS) {
    __shared__ Type::Weights unpacked[STEP_GROUPS][ROWS];
    __shared__ Type::Activations activations[STEP_GROUPS][BATCH];
    await_earlier_kernels();
    const Product product = PRODUCT;
    const OwnBatch batch = OWN_BATCH;
    if (batch.size == 0) return;

    // To load, a thread takes one group of one row, and of one member. Beyond the last it repeats that one.
    const u32 thread = threadIdx.x, groups = (cols + 31) / 32;
    const u32* tile = product.tile(batch.slot, ROWS * blockIdx.x + thread % ROWS);
    const float* member = batch.input_of(min(thread % BATCH, batch.size - 1));
    const u32 own_rows = thread % 16, own_members = thread / 16 * 4;
    float sums[4][4] = {};
    for (u32 first = 0; first < groups; first += STEP_GROUPS) {
        const u32 count = min(STEP_GROUPS, groups - first), w = thread / ROWS, x = thread / BATCH;
        if (w < count) unpacked[w][thread % ROWS] = Type::unpack(tile, thread % 8, first + w, cols);
        if (x < count) activations[x][thread % BATCH] = Type::activations(member, first + x, cols);
        __syncthreads();
        for (u32 group = 0; group < count && own_members < batch.size; group++) {
#pragma unroll
            for (u32 i = 0; i < 16; i++)
                sums[i / 4][i % 4] +=
                    dot(unpacked[group][own_rows + i / 4 * 16], activations[group][own_members + i % 4]);
        }
        __syncthreads();
    }
#pragma unroll
    for (u32 i = 0; i < 16; i++) {
        if (own_members + i % 4 >= batch.size) continue;
        const u32 output_row = batch.first_row + own_members + i % 4, row = ROWS * blockIdx.x + own_rows + i / 4 * 16;
        const float scaled = product.factor(batch.slot, row) * sums[i / 4][i % 4];
        product.store(output_row, row, scaled + product.base(batch.slot, output_row, row));
    }
}
