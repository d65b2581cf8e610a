// The instructions of `tensor_cores.cuh`, worked out element by element from the PTX ISA's "Matrix Fragments for
// mma.m16n8k16", "Matrix Fragments for mma.m16n8k32", "ldmatrix" and "cp.async". The layouts agree with those in
// NVIDIA's CUTLASS, `include/cute/atom/mma_traits_sm80.hpp` and `copy_traits_sm75.hpp`.

struct Operands { unsigned a[4], b[2]; };

// Adds a × b to a lane's four sums. A row of a and a column of b have `words` words, whose product `dot` gives.
template <class Sum, class Dot>
static inline void multiply(Sum (&sums)[4], const Operands& own, unsigned words, Dot dot) {
    offer(own);
    const unsigned lane = threadIdx.x % 32;
    for (unsigned i = 0; i < 4; i++) {
        const unsigned row = lane / 4 + i / 2 * 8, column = lane % 4 * 2 + i % 2;
        for (unsigned word = 0; word < words; word++) {
            const unsigned a = offered_by<Operands>(row % 8 * 4 + word % 4).a[row / 8 + word / 4 * 2];
            const unsigned b = offered_by<Operands>(column * 4 + word % 4).b[word / 4];
            sums[i] += dot(a, b);
        }
    }
}

static inline int dot_of_bytes(unsigned a, unsigned b) { return __dp4a(a, b, 0); }

static inline float dot_of_halves(unsigned a, unsigned b) {
    return from_half(a) * from_half(b) + from_half(a >> 16) * from_half(b >> 16);
}

static inline void multiply_16_bytes(int (&sums)[4], unsigned a_upper, unsigned a_lower, unsigned b) {
    multiply(sums, {{a_upper, a_lower}, {b}}, 4, dot_of_bytes);
}

static inline void multiply_32_bytes(int (&sums)[4], const unsigned (&a)[4], unsigned b_first, unsigned b_second) {
    multiply(sums, {{a[0], a[1], a[2], a[3]}, {b_first, b_second}}, 8, dot_of_bytes);
}

static inline void multiply_halves(float (&sums)[4], const unsigned (&a)[4], unsigned b_first, unsigned b_second) {
    multiply(sums, {{a[0], a[1], a[2], a[3]}, {b_first, b_second}}, 8, dot_of_halves);
}

struct MatrixRow { unsigned short halves[8]; };

static inline void load_matrices(unsigned (&words)[4], const void* own_row, bool transposed) {
    if (reinterpret_cast<size_t>(own_row) % 16 != 0) abort();
    offer(*static_cast<const MatrixRow*>(own_row));
    const unsigned lane = threadIdx.x % 32;
    for (unsigned matrix = 0; matrix < 4; matrix++) {
        words[matrix] = 0;
        for (unsigned half = 0; half < 2; half++) {
            unsigned row = lane / 4, column = lane % 4 * 2 + half;
            if (transposed) std::swap(row, column);
            words[matrix] |= unsigned(offered_by<MatrixRow>(8 * matrix + row).halves[column]) << 16 * half;
        }
    }
}

static inline void load_fragments(unsigned (&words)[4], const void* row) { load_matrices(words, row, false); }
static inline void load_transposed_fragments(unsigned (&words)[4], const void* row) { load_matrices(words, row, true); }

// A copy spoils its target at once, and fills it only when it is waited for. So it gives a wrong answer both if it
// starts too early and if it is read too early.
struct PendingCopy { void* to; const void* from; };
constexpr unsigned MOST_PENDING = 64;
static struct { PendingCopy copies[MOST_PENDING]; unsigned count; } pending_copies[FIBRES];

static inline void start_copy(void* to, const void* from) {
    if ((reinterpret_cast<size_t>(to) | reinterpret_cast<size_t>(from)) % 16 != 0) abort();
    memset(to, 0xff, 16);
    auto& own = pending_copies[threadIdx.x];
    if (own.count == MOST_PENDING) abort();
    own.copies[own.count++] = {to, from};
}

static inline void finish_copies() {
    auto& own = pending_copies[threadIdx.x];
    for (unsigned at = 0; at < own.count; at++) memcpy(own.copies[at].to, own.copies[at].from, 16);
    own.count = 0;
}

static inline float quick_exp2(float power) { return exp2f(power); }
