// A token's logits, as `StreamLogits` in the back ends' API defines them. A block takes one token.
#define LOGIT_PARAMETERS const float* raw_logits, u32 logits_stride, const float* affine, u32 logit_count
#define LOGITS Logits{raw_logits + blockIdx.x * logits_stride, affine, logit_count}

struct Logits {
    const float *raw, *affine;
    u32 count;

    INLINE float at(u32 index) const { return affine[index] * raw[index] + affine[count + index]; }
};

