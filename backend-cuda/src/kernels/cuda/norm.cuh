// What the kernels that normalise share. A block takes spans of one row. A short span takes one warp, so that a block
// takes WARPS of them, and a long one takes the whole block. A thread has every `span_threads`th column of its span.
#define NORM_PARAMETERS const float* weight, u32 span, u32 spans, u32 span_threads, float epsilon
#define NORM own_span(weight, span, spans, span_threads, epsilon)

struct Norm {
    // This thread's columns.
    u32 first, end, step;
    u32 span;
    float epsilon;

    // Calls `use(column, read(column))` for each of this thread's columns. It reads RUN values before it uses any, so
    // that their latencies overlap.
    template <class Read, class Use>
    INLINE void each_column(Read read, Use use) const {
        constexpr u32 RUN = 8;
        for (u32 start = first; start < end; start += RUN * step) {
            decltype(read(0)) values[RUN] = {};
#pragma unroll
            for (u32 i = 0; i < RUN; i++)
                if (start + i * step < end) values[i] = read(start + i * step);
#pragma unroll
            for (u32 i = 0; i < RUN; i++)
                if (start + i * step < end) use(start + i * step, values[i]);
        }
    }

    // Starts to fetch this thread's columns of a row of weights, which need not wait for earlier kernels.
    INLINE void prefetch_columns(const float* weight) const {
        for (u32 column = first; column < end; column += step) prefetch(weight + column);
    }

    // The sum of a value over the span's threads. The whole block calls it, and passes a barrier before the next call.
    INLINE float total(float value) const {
        __shared__ float warp_sums[WARPS];
        value = sum_of_lanes(value);
        if (step == THREADS) {
            if (threadIdx.x % WARP == 0) warp_sums[threadIdx.x / WARP] = value;
            __syncthreads();
            value = 0;
            for (u32 warp = 0; warp < WARPS; warp++) value += warp_sums[warp];
        }
        return value;
    }

    // The factor that normalises the span, from the sum of this thread's squares. It is called as `total` is.
    INLINE float factor(float squares) const { return rsqrtf(total(squares) / span + epsilon); }

    // The factor that normalises the span of a row. The whole block calls it.
    INLINE float factor_of(const float* row) const {
        float squares = 0;
        each_column([&](u32 column) { return row[column]; }, [&](u32, float value) { squares += value * value; });
        return factor(squares);
    }

    // The output may be the input.
    INLINE void write_normed(const float* input, float factor, const float* weight, float* output) const {
        each_column([&](u32 column) { return input[column] * factor * weight[column]; },
                    [&](u32 column, float normed) { output[column] = normed; });
    }
};

// Finds this thread's columns, and starts to fetch their weights.
INLINE Norm own_span(const float* weight, u32 span, u32 spans, u32 span_threads, float epsilon) {
    const u32 index = blockIdx.x * (THREADS / span_threads) + threadIdx.x / span_threads;
    const u32 first = index * span + threadIdx.x % span_threads;
    const u32 end = index < spans ? (index + 1) * span : 0;
    const Norm norm = {first, end, span_threads, span, epsilon};
    norm.prefetch_columns(weight);
    return norm;
}

// For a block whose threads all share `width` columns.
INLINE Norm whole_block(u32 width, u32 span, float epsilon) { return {threadIdx.x, width, THREADS, span, epsilon}; }

