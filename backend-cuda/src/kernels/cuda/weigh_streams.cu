// Sums a token's streams into the output, and normalises that in place. A thread reads back only what it wrote.
KERNEL(LOGIT_PARAMETERS, const float* streams, u32 streams_stride, float least_share, const float* weight,
       float epsilon, float* output, u32 output_stride, u32 width) {
    const Norm norm = whole_block(width, width, epsilon);
    norm.prefetch_columns(weight);
    await_earlier_kernels();
    streams += blockIdx.x * streams_stride;
    output += blockIdx.x * output_stride;

    float shares[STREAMS];
#pragma unroll
    for (u32 stream = 0; stream < STREAMS; stream++) shares[stream] = sigmoid(LOGITS.at(stream)) + least_share;
    auto weighted_sum = [&](u32 column) {
        float sum = 0;
#pragma unroll
        for (u32 stream = 0; stream < STREAMS; stream++) sum += shares[stream] * streams[stream * width + column];
        return sum;
    };
    float squares = 0;
    norm.each_column(weighted_sum, [&](u32 column, float sum) {
        output[column] = sum;
        squares += sum * sum;
    });
    norm.write_normed(output, norm.factor(squares), weight, output);
}
