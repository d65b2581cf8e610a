// The kernels include no header, so that NVRTC needs no toolkit beside it. NAME and THREADS come from `source.rs`.
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS) NAME
// Likewise, with as many registers as still leave a multiprocessor room for this many blocks.
#define KERNEL_WITH_ROOM_FOR(blocks) extern "C" __global__ void __launch_bounds__(THREADS, blocks) NAME
#define INLINE __device__ __forceinline__

typedef unsigned u32;
typedef unsigned short u16;
typedef unsigned char u8;
typedef unsigned long long u64;

constexpr u32 WARP = 32, WARPS = THREADS / WARP, WHOLE_WARP = 0xffffffff;

// Four floats that move in one instruction.
struct alignas(16) Quad { float values[4]; };

INLINE float sigmoid(float x) { return 1 / (1 + expf(-x)); }

// For every lane, the sum over its run of LANES neighbours. All lanes of the warp must call it.
template <u32 LANES = WARP>
INLINE float sum_of_lanes(float value) {
#pragma unroll
    for (u32 gap = 1; gap < LANES; gap *= 2) value += __shfl_xor_sync(WHOLE_WARP, value, gap);
    return value;
}

// Likewise, the largest.
template <u32 LANES = WARP>
INLINE float largest_of_lanes(float value) {
#pragma unroll
    for (u32 gap = 1; gap < LANES; gap *= 2) value = fmaxf(value, __shfl_xor_sync(WHOLE_WARP, value, gap));
    return value;
}

#ifndef EMULATED
INLINE float from_half(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

INLINE u16 to_half(float value) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

// From compute capability 9.0 on, a kernel starts while the one before it is still running, which hides the time that
// a launch takes. Every thread calls this before it returns, or touches anything but constant weights. For the same
// reason no pointer to what another kernel writes is `__restrict__`: that would let the compiler read it early.
INLINE void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Starts to bring an address into the L2 cache.
INLINE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }
#endif
