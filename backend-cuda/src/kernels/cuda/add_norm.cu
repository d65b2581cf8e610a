// Adds to each row of `sum`, and normalises the result into `output`. A thread reads back only the sums that it wrote.
KERNEL(NORM_PARAMETERS, const float* addend, u32 addend_stride, float* sum, u32 sum_stride, float* output,
       u32 output_stride) {
    const Norm norm = NORM;
    await_earlier_kernels();
    addend += blockIdx.y * addend_stride;
    sum += blockIdx.y * sum_stride;
    output += blockIdx.y * output_stride;

    float squares = 0;
    norm.each_column([&](u32 column) { return sum[column] + addend[column]; },
                     [&](u32 column, float added) {
                         sum[column] = added;
                         squares += added * added;
                     });
    norm.write_normed(sum, norm.factor(squares), weight, output);
}
