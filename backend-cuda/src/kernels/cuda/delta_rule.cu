// The columns of a head's matrix never mix, so one block takes COLUMNS of them through all the tokens, in registers.
// A few neighbouring lanes share each column, and sum by shuffles: the block meets only to stage a run of tokens.
// With BY_CHANNEL, each key dimension has a forget gate and a bias of its own, and otherwise each head.
constexpr u32 LANES = THREADS / COLUMNS, OWN = KEY_DIM / LANES;
// Each column's lanes stage one query or one key.
constexpr u32 RUN = COLUMNS / 2;

// A lane's part of a vector. Padded, so that neighbours in shared memory fall in different banks.
struct alignas(16) Part { float values[OWN], unused[4]; };

// The dot product of two vectors of which each lane has a part. Two chains halve the time that it takes.
INLINE float dot(const float* a, const float* b) {
    float sums[2] = {};
#pragma unroll
    for (u32 i = 0; i < OWN; i++) sums[i % 2] += a[i] * b[i];
    return sum_of_lanes<LANES>(sums[0] + sums[1]);
}

KERNEL(const float* qkv, u32 qkv_stride, const float* write_gates, u32 write_stride, const float* forget_gates,
       u32 forget_stride, float* output, u32 output_stride, const float* decay, float* state, u32 tokens, u32 fresh,
       float epsilon, float least_log) {
    __shared__ Part staged[RUN][2][LANES], kept_of_channels[BY_CHANNEL ? RUN : 1][LANES];
    __shared__ float values[RUN][COLUMNS], kept_of_head[RUN], learnt[RUN];
    await_earlier_kernels();
    const u32 thread = threadIdx.x, lane = thread % LANES, own_column = thread / LANES, head = blockIdx.y;
    const u32 key_head = IN_TURNS ? head % KEY_HEADS : head / (VALUE_HEADS / KEY_HEADS);
    // Columns beyond the last repeat it, and are not stored.
    const bool is_real = blockIdx.x * COLUMNS + own_column < VALUE_DIM;
    const u32 column = min(blockIdx.x * COLUMNS + own_column, VALUE_DIM - 1);
    state += (head * KEY_DIM + lane) * VALUE_DIM + column;

    float memory[OWN];
#pragma unroll
    for (u32 i = 0; i < OWN; i++) memory[i] = fresh ? 0 : state[i * LANES * VALUE_DIM];

    for (u32 first = 0; first < tokens; first += RUN) {
        const u32 count = min(RUN, tokens - first), is_key = own_column % 2;
        const float* vector = qkv + (first + min(own_column / 2, count - 1)) * qkv_stride;
        Part part = {};
#pragma unroll
        for (u32 i = 0; i < OWN; i++)
            part.values[i] = vector[(is_key * KEY_HEADS + key_head) * KEY_DIM + i * LANES + lane];
        const float scale = rsqrtf((dot(part.values, part.values) + epsilon) * (is_key ? 1 : KEY_DIM));
#pragma unroll
        for (u32 i = 0; i < OWN; i++) part.values[i] *= scale;
        staged[own_column / 2][is_key][lane] = part;
        for (u32 at = lane; at < count; at += LANES)
            values[at][own_column] =
                qkv[(first + at) * qkv_stride + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + column];
        if (thread < count) learnt[thread] = sigmoid(write_gates[(first + thread) * write_stride + head]);
        if (BY_CHANNEL) {
#pragma unroll 4
            for (u32 i = thread; i < count * KEY_DIM; i += THREADS) {
                const u32 at = i / KEY_DIM, channel = i % KEY_DIM, gate = head * KEY_DIM + channel;
                const float a = forget_gates[(first + at) * forget_stride + gate] + decay[VALUE_HEADS + gate];
                const float share = expf(least_log * sigmoid(decay[head] * a));
                kept_of_channels[at][channel % LANES].values[channel / LANES] = share;
            }
        } else if (thread < count) {
            const float a = forget_gates[(first + thread) * forget_stride + head] + decay[VALUE_HEADS + head];
            kept_of_head[thread] = expf(decay[head] * (fmaxf(a, 0) + log1pf(expf(-fabsf(a)))));
        }
        __syncthreads();

        for (u32 at = 0; at < count; at++) {
            if (BY_CHANNEL) {
                const Part shares = kept_of_channels[at][lane];
#pragma unroll
                for (u32 i = 0; i < OWN; i++) memory[i] *= shares.values[i];
            }
            const float kept = BY_CHANNEL ? 1 : kept_of_head[at];
            const Part key = staged[at][1][lane], query = staged[at][0][lane];
            const float change = learnt[at] * (values[at][own_column] - kept * dot(key.values, memory));
#pragma unroll
            for (u32 i = 0; i < OWN; i++) memory[i] = kept * memory[i] + change * key.values[i];
            const float result = dot(query.values, memory);
            if (is_real && lane == 0) output[(first + at) * output_stride + head * VALUE_DIM + column] = result;
        }
        __syncthreads();
    }

#pragma unroll
    for (u32 i = 0; i < OWN; i++)
        if (is_real) state[i * LANES * VALUE_DIM] = memory[i];
}
