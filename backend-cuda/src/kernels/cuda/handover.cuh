// What the kernels share that take a block's result, and may normalise their own for the next block. `extra` may be
// null, and without a next norm `next_weight` is. A block takes one token.
#define HANDOVER_PARAMETERS                                                                                     \
    float* addend, u32 addend_stride, const float* extra, u32 extra_stride, const float* next_weight,           \
        u32 next_span, float next_epsilon, float* next_output, u32 next_stride
#define BLOCK_RESULT \
    BlockResult{addend + blockIdx.x * addend_stride, extra ? extra + blockIdx.x * extra_stride : nullptr}

struct BlockResult {
    float* addend;
    const float* extra;

    INLINE float at(u32 column) const { return addend[column] + (extra ? extra[column] : 0); }
    INLINE void clear(u32 column) const { addend[column] = 0; }
};

