// The tensor cores' instructions, which a whole warp executes together. Each matrix is a *fragment*: it is spread over
// the lanes' registers. With g = lane / 4 and t = lane % 4, and rows of operands counted in 32-bit words:
//
//   a, 16 rows of 8 words       a[0] = row g, word t     a[1] = row g + 8, word t     a[2], a[3]: word t + 4 of those
//   b, 8 columns of 8 words     b[0] = column g, word t  b[1] = column g, word t + 4
//   sums, 16 rows × 8 columns   sums[0], sums[1] = row g, columns 2t and 2t + 1       sums[2], sums[3]: row g + 8
//
// The source is the PTX ISA's "Matrix Fragments for mma.m16n8k16" and "mma.m16n8k32". Turing (7.5) has only smaller
// shapes, from which these are put together.

// Sixteen bytes that move in one instruction.
struct alignas(16) Chunk { u32 words[4]; };

#ifndef EMULATED
// sums += a × b over 16 signed bytes, which are half of the fragments above: a[0], a[1] and b[0], or the others.
INLINE void multiply_16_bytes(int (&sums)[4], u32 a_upper, u32 a_lower, u32 b) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
        : "r"(a_upper), "r"(a_lower), "r"(b));
#else
    asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+r"(sums[0]), "+r"(sums[1])
        : "r"(a_upper), "r"(b));
    asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+r"(sums[2]), "+r"(sums[3])
        : "r"(a_lower), "r"(b));
#endif
}

// sums += a × b over 32 signed bytes.
INLINE void multiply_32_bytes(int (&sums)[4], const u32 (&a)[4], u32 b_first, u32 b_second) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_first), "r"(b_second));
#else
    multiply_16_bytes(sums, a[0], a[1], b_first);
    multiply_16_bytes(sums, a[2], a[3], b_second);
#endif
}

// sums += a × b over 16 halves.
INLINE void multiply_halves(float (&sums)[4], const u32 (&a)[4], u32 b_first, u32 b_second) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_first), "r"(b_second));
#else
#pragma unroll
    for (u32 part = 0; part < 2; part++)
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
            : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
            : "r"(a[2 * part]), "r"(a[2 * part + 1]), "r"(part ? b_second : b_first));
#endif
}

INLINE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Reads four matrices of 8 rows × 16 bytes from shared memory. Lane 8m + r names row r of matrix m, and every lane
// gets word t of row g of each.
INLINE void load_fragments(u32 (&words)[4], const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(shared_address(row))
                 : "memory");
}

// The same, after transposing each matrix as 8 × 8 halves.
INLINE void load_transposed_fragments(u32 (&words)[4], const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(shared_address(row))
                 : "memory");
}

// Starts a copy from global into shared memory. It is done once the thread has called `finish_copies`.
INLINE void start_copy(Chunk* to, const Chunk* from) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
#else
    *to = *from;
#endif
}

INLINE void finish_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// 2 to a power, good to two units in the last place.
INLINE float quick_exp2(float power) {
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(power));
    return result;
}
#endif

INLINE u32 pack_halves(float low, float high) {
#if __CUDA_ARCH__ >= 800
    u32 both;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
    return both;
#else
    return to_half(low) | u32(to_half(high)) << 16;
#endif
}
