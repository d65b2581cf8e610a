// The kernels include no header, so that NVRTC needs no toolkit beside it.
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS) kernel
#define INLINE __device__ __forceinline__

typedef unsigned u32;
typedef unsigned short u16;
typedef unsigned char u8;
typedef unsigned long long u64;

INLINE float sigmoid(float x) { return 1 / (1 + expf(-x)); }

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
#endif

