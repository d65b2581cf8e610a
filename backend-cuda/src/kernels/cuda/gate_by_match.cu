// One block for each stream of each token.
KERNEL(const float* queries, u32 queries_stride, const float* keys, u32 keys_stride, const float* value,
       u32 value_stride, float* output, u32 output_stride, u32 width, float least_match) {
    await_earlier_kernels();
    const Norm columns = whole_block(width, width, 0);
    const u32 token = blockIdx.y, start = blockIdx.x * width;
    queries += token * queries_stride + start;
    keys += token * keys_stride + start;
    value += token * value_stride;
    output += token * output_stride + start;

    float own = 0;
    columns.each_column([&](u32 column) { return queries[column] * keys[column]; },
                        [&](u32, float term) { own += term; });
    const float match = columns.total(own) / sqrtf(width), root = sqrtf(fmaxf(fabsf(match), least_match));
    // A match of zero has no sign, and a NaN stays one.
    const float gate = sigmoid(match > 0 ? root : match < 0 ? -root : match);
    columns.each_column([&](u32 column) { return gate * value[column]; },
                        [&](u32 column, float gated) { output[column] = gated; });
}
