// One block makes the key of one pool, with a thread for each of its `dims` dimensions. With `biases` the pooling is
// gated, and otherwise it is a mean. Only the first block's pool can have tokens in the state, so that block then
// updates the state, each thread the columns that it read. It does that even if its pool stays unfinished.
KERNEL(const float* input, u32 input_stride, const float* rotation, u32 rotation_stride, u32 pairs, const float* biases,
       const float* weight, float epsilon, float* state, float* keys, u32 keys_stride, u32 dims, u32 pool, u32 position,
       u32 tokens) {
    __shared__ float unrotated[THREADS];
    await_earlier_kernels();
    const Norm norm = whole_block(dims, dims, epsilon);
    const u32 dim = threadIdx.x, width = biases ? 2 * dims : dims, end = position + tokens;
    const u32 own_pool = position / pool + blockIdx.x, first = own_pool * pool;
    // Threads beyond the last dimension only keep the others company at barriers.
    const bool is_real = dim < dims;
    auto own = [&](const float* row) { return is_real ? row[dim] : 0; };
    auto input_at = [&](u32 at) {
        return at >= position ? input + (at - position) * input_stride : state + at % pool * width;
    };

    auto mean_key = [&] {
        float sum = 0;
#pragma unroll 4
        for (u32 at = first; at < first + pool; at++) sum += own(input_at(at));
        const float mean = sum / pool;
        unrotated[dim] = mean * norm.factor(mean * mean) * own(weight);
        __syncthreads();
        return rotated(unrotated, rotation + (first + pool - 1 - position) * rotation_stride, pairs, true, dim);
    };
    // With a running softmax. Its weights sum to 1, so the norm's factors and biases can wait until the end.
    auto gated_key = [&] {
        float largest = -3e38f, total = 0, sum = 0;
        for (u32 nth = 0; nth < pool; nth++) {
            const float* row = input_at(first + nth);
            const float raw = own(row), gate = own(row + dims) + own(biases + nth * dims);
            const float mean = norm.total(raw) / dims, centred = is_real ? raw - mean : 0;
            __syncthreads();
            const float normed = centred * norm.factor(centred * centred);
            __syncthreads();
            const float raised = fmaxf(largest, gate), correction = expf(largest - raised), share = expf(gate - raised);
            sum = sum * correction + share * normed;
            total = total * correction + share;
            largest = raised;
        }
        return sum / total * own(weight) + own(weight + dims);
    };
    if (first + pool <= end) {
        const float key = biases ? gated_key() : mean_key();
        if (is_real) keys[own_pool * keys_stride + dim] = key;
    }

    if (blockIdx.x > 0 || !is_real) return;
    for (u32 at = max(position, end / pool * pool); at < end; at++)
        for (u32 column = dim; column < width; column += dims) state[at % pool * width + column] = input_at(at)[column];
}
