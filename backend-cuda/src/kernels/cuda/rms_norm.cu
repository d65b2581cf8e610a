// Normalises spans of each row. The output may be the input.
KERNEL(NORM_PARAMETERS, const float* input, u32 input_stride, float* output, u32 output_stride) {
    const Norm norm = NORM;
    await_earlier_kernels();
    input += blockIdx.y * input_stride;
    output += blockIdx.y * output_stride;

    norm.write_normed(input, norm.factor_of(input), weight, output);
}
