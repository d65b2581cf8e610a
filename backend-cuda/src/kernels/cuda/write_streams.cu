// Mixes a token's streams, and adds a block's result to each. A thread takes the same columns of every stream, so it
// works in place, and reads back only what it wrote. With no `iterations`, each stream keeps to itself.

// Sinkhorn's iterations, by one warp. The matrix is padded to 8 × 8 with zeros: lane 8r + c has column c of rows r and
// r + 4.
INLINE void balance(float (&mix)[STREAMS][STREAMS], Logits logits, u32 iterations, float epsilon) {
    static_assert(STREAMS <= 8, "a warp holds 8 × 8");
    constexpr u32 OWN = STREAMS <= 4 ? 1 : 2;
    const u32 to = threadIdx.x % 8;
    auto from = [&](u32 i) { return threadIdx.x / 8 + 4 * i; };
    auto is_real = [&](u32 i) { return from(i) < STREAMS && to < STREAMS; };

    float own[OWN];
#pragma unroll
    for (u32 i = 0; i < OWN; i++) {
        const float logit = is_real(i) ? logits.at(STREAMS + from(i) * STREAMS + to) : -3e38f;
        const float power = expf(logit - largest_of_lanes<8>(logit)), total = sum_of_lanes<8>(power);
        own[i] = is_real(i) ? power / total + epsilon : 0;
    }
    for (u32 iteration = 0; iteration < iterations; iteration++) {
        float column_sum = 0;
#pragma unroll
        for (u32 i = 0; i < OWN; i++) {
            const float row_sum = sum_of_lanes<8>(own[i]);
            if (iteration > 0 && is_real(i)) own[i] /= row_sum + epsilon;
            column_sum += own[i];
        }
        column_sum += __shfl_xor_sync(WHOLE_WARP, column_sum, 8);
        column_sum += __shfl_xor_sync(WHOLE_WARP, column_sum, 16);
#pragma unroll
        for (u32 i = 0; i < OWN; i++)
            if (is_real(i)) own[i] /= column_sum + epsilon;
    }
#pragma unroll
    for (u32 i = 0; i < OWN; i++)
        if (is_real(i)) mix[from(i)][to] = own[i];
}

KERNEL_WITH_ROOM_FOR(1)(HANDOVER_PARAMETERS, LOGIT_PARAMETERS, u32 iterations, float mix_epsilon, float* streams,
                        u32 streams_stride, u32 width) {
    __shared__ float mix[STREAMS][STREAMS];
    const Norm norm = whole_block(width, next_span, next_epsilon);
    for (u32 stream = 0; next_weight && stream < STREAMS; stream++) norm.prefetch_columns(next_weight + stream * width);
    await_earlier_kernels();
    const BlockResult result = BLOCK_RESULT;
    streams += blockIdx.x * streams_stride;

    float shares[STREAMS];
#pragma unroll
    for (u32 to = 0; to < STREAMS; to++) shares[to] = 2 * sigmoid(LOGITS.at(to));
    if (iterations > 0) {
        if (threadIdx.x < WARP) balance(mix, LOGITS, iterations, mix_epsilon);
        __syncthreads();
    }

    struct Column { float streams[STREAMS], result; };
    auto read = [&](u32 column) {
        Column old;
#pragma unroll
        for (u32 from = 0; from < STREAMS; from++) old.streams[from] = streams[from * width + column];
        old.result = result.at(column);
        return old;
    };
    float squares[STREAMS] = {};
    norm.each_column(read, [&](u32 column, const Column& old) {
#pragma unroll
        for (u32 to = 0; to < STREAMS; to++) {
            float value = shares[to] * old.result;
            if (iterations == 0) {
                value += old.streams[to];
            } else {
#pragma unroll
                for (u32 from = 0; from < STREAMS; from++) value += mix[from][to] * old.streams[from];
            }
            streams[to * width + column] = value;
            squares[to] += value * value;
        }
        result.clear(column);
    });
    if (!next_weight) return;

    float all_squares = 0;
#pragma unroll
    for (u32 stream = 0; stream < STREAMS; stream++) all_squares += squares[stream];
    next_output += blockIdx.x * next_stride;
#pragma unroll
    for (u32 stream = 0; stream < STREAMS; stream++) {
        if (stream > 0) __syncthreads();
        const float factor = norm.factor(next_span == width ? squares[stream] : all_squares);
        const u32 start = stream * width;
        norm.write_normed(streams + start, factor, next_weight + start, next_output + start);
    }
}
