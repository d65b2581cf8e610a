// Normalises a block's result, and adds it to a row of `sum`. A thread reads back only the sums that it wrote.
KERNEL(HANDOVER_PARAMETERS, const float* weight, float epsilon, float* sum, u32 sum_stride, u32 width, float scale) {
    const Norm norm = whole_block(width, width, epsilon);
    norm.prefetch_columns(weight);
    if (next_weight) norm.prefetch_columns(next_weight);
    await_earlier_kernels();
    const BlockResult result = BLOCK_RESULT;
    sum += blockIdx.x * sum_stride;

    float squares = 0;
    norm.each_column([&](u32 column) { return result.at(column); },
                     [&](u32, float value) { squares += value * value; });
    const float factor = norm.factor(squares);

    float sum_squares = 0;
    norm.each_column([&](u32 column) { return scale * (sum[column] + result.at(column) * factor * weight[column]); },
                     [&](u32 column, float added) {
                         sum[column] = added;
                         sum_squares += added * added;
                         result.clear(column);
                     });
    if (!next_weight) return;

    __syncthreads();
    const float next_factor = whole_block(width, next_span, next_epsilon).factor(sum_squares);
    norm.write_normed(sum, next_factor, next_weight, next_output + blockIdx.x * next_stride);
}
