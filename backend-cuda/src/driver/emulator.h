// As much of CUDA as the kernels use. Between two barriers each warp runs alone, and between two shuffles each of its
// threads, in an order that is reversed every time, so that a missing barrier gives a wrong answer.
// FIBRES, the threads of a block, comes from `emulator.rs`.
#undef _FORTIFY_SOURCE  // it takes a jump to another fibre's stack for an error
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include <utility>

// Not <math.h>, which takes longer to compile than most kernels do.
extern "C" {
float expf(float), exp2f(float), log1pf(float), tanhf(float), sqrtf(float), fabsf(float), floorf(float), rintf(float),
    roundf(float), fminf(float, float), fmaxf(float, float), fmaf(float, float, float);
}

#define EMULATED
#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static

struct Index { unsigned x, y, z; };
static Index threadIdx, blockIdx;

static inline float from_half(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
static inline unsigned short to_half(float value) { return __builtin_bit_cast(unsigned short, _Float16(value)); }
static inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
static inline int __float_as_int(float value) { return __builtin_bit_cast(int, value); }
static inline float rsqrtf(float value) { return 1 / sqrtf(value); }
static inline unsigned min(unsigned a, unsigned b) { return a < b ? a : b; }
static inline unsigned max(unsigned a, unsigned b) { return a < b ? b : a; }
static inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
static inline unsigned atomicAdd(unsigned* at, unsigned more) { return (*at += more) - more; }
static inline void await_earlier_kernels() {}
static inline void prefetch(const void*) {}

static inline int __dp4a(int a, int b, int sum) {
    for (int shift = 0; shift < 32; shift += 8) sum += (signed char)(a >> shift) * (signed char)(b >> shift);
    return sum;
}

static inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
    unsigned picked = 0;
    for (int at = 0; at < 4; at++, selectors >>= 4)
        picked |= ((selectors & 4 ? high : low) >> selectors % 4 * 8 & 255) << 8 * at;
    return picked;
}

enum Stop { SHUFFLE, BARRIER, END };
// At a shuffle each thread offers a few words, which are shown to its warp once all its threads have got there.
struct Offer { unsigned words[6]; };
struct Fibre { bool has_begun; jmp_buf place; Stop stop; Offer offered, shown; char stack[32768]; };
static Fibre fibres[FIBRES];
static jmp_buf scheduler;
static void (*body)();

// Fibres take turns by `_longjmp`, since `swapcontext` makes a system call each time.
static void stop_at(Stop stop) {
    fibres[threadIdx.x].stop = stop;
    if (!_setjmp(fibres[threadIdx.x].place)) _longjmp(scheduler, 1);
}

// A fibre runs its thread of one block after another.
static void run_fibre() {
    while (true) {
        body();
        stop_at(END);
    }
}

// Runs a fibre up to its next stop.
static void resume(Fibre& fibre) {
    if (_setjmp(scheduler)) return;
    if (fibre.has_begun) _longjmp(fibre.place, 1);
    fibre.has_begun = true;
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {fibre.stack, 0, sizeof fibre.stack};
    context.uc_link = nullptr;
    makecontext(&context, run_fibre, 0);
    setcontext(&context);
}

static inline void __syncthreads() { stop_at(BARRIER); }

// Shows a value to the rest of the warp, all of which must do the same.
template <class Value>
static inline void offer(const Value& value) {
    static_assert(sizeof value <= sizeof(Offer));
    memcpy(&fibres[threadIdx.x].offered, &value, sizeof value);
    stop_at(SHUFFLE);
}

// What a lane of this warp offered last.
template <class Value>
static inline Value offered_by(unsigned lane) {
    Value value;
    memcpy(&value, &fibres[threadIdx.x / 32 * 32 + lane % 32].shown, sizeof value);
    return value;
}

template <class Value>
static inline Value __shfl_sync(unsigned, Value value, unsigned lane) {
    offer(value);
    return offered_by<Value>(lane);
}

static inline float __shfl_xor_sync(unsigned lanes, float value, unsigned gap) {
    return __shfl_sync(lanes, value, threadIdx.x ^ gap);
}

static inline bool __any_sync(unsigned, bool holds) {
    offer(holds);
    for (unsigned lane = 0; lane < 32; lane++) holds |= offered_by<bool>(lane);
    return holds;
}

// Runs a warp up to its next barrier, or to its end.
static void run_warp(unsigned first, bool reversed) {
    do {
        for (unsigned turn = 0; turn < 32; turn++) {
            threadIdx.x = first + (reversed ? 31 - turn : turn);
            resume(fibres[threadIdx.x]);
        }
        for (unsigned thread = first; thread < first + 32; thread++) {
            if (fibres[thread].stop != fibres[first].stop) abort();  // some wait for others that will never come
            fibres[thread].shown = fibres[thread].offered;
        }
    } while (fibres[first].stop == SHUFFLE);
}

static void run_block(unsigned threads) {
    for (unsigned round = blockIdx.x, done = 0; done == 0; round++) {
        for (unsigned turn = 0; turn < threads; turn += 32) {
            run_warp(round % 2 ? threads - 32 - turn : turn, round % 2);
            if (fibres[threadIdx.x].stop == END) done += 32;
        }
        if (done != 0 && done != threads) abort();  // some threads wait at a barrier that others will never reach
    }
}

template <class... Parameters, size_t... AT>
static void call(void (*kernel)(Parameters...), void** arguments, std::index_sequence<AT...>) {
    kernel(*static_cast<Parameters*>(arguments[AT])...);
}

template <class... Parameters>
static void emulate(void (*kernel)(Parameters...), unsigned* grid, unsigned threads, void** arguments) {
    static void (*held_kernel)(Parameters...);
    static void** held_arguments;
    held_kernel = kernel, held_arguments = arguments;
    body = [] { call(held_kernel, held_arguments, std::index_sequence_for<Parameters...>()); };
    for (blockIdx.z = 0; blockIdx.z < grid[2]; blockIdx.z++)
        for (blockIdx.y = 0; blockIdx.y < grid[1]; blockIdx.y++)
            for (blockIdx.x = 0; blockIdx.x < grid[0]; blockIdx.x++) run_block(threads);
}
