// One block finds one token's `budget` best pools exactly, by a radix select.
//
// A score's *rank* is a word that is lower for a better one. Three passes each count the ranks by one more digit, and
// so narrow down the worst rank that is chosen. A fourth writes the pools with a better rank, and the earliest of those
// with that very rank, in order. Rows of scores are padded to a whole number of RUNs.
constexpr u32 DIGIT_BITS = 11, DIGITS = 1 << DIGIT_BITS, OWN_DIGITS = DIGITS / THREADS;
static_assert(WARPS <= WARP && THREADS * RUN < 1 << 16, "one warp sums over the warps, two counts to a word");

// A thread's ranks of RUN consecutive pools.
struct Run { u32 ranks[RUN]; };

INLINE Run read_run(const float* scores, u32 first) {
    Run run;
#pragma unroll
    for (u32 at = 0; at < RUN; at += 4) {
        const Quad quad = *reinterpret_cast<const Quad*>(scores + first + at);
#pragma unroll
        for (u32 i = 0; i < 4; i++) run.ranks[at + i] = 0x7fffffffu - u32(key_of(quad.values[i]));
    }
    return run;
}

// The sum over this lane and those before it.
INLINE u32 running_sum(u32 value) {
    const u32 lane = threadIdx.x % WARP;
#pragma unroll
    for (u32 gap = 1; gap < WARP; gap *= 2) {
        const u32 earlier = __shfl_sync(WHOLE_WARP, value, (lane - gap) % WARP);
        if (lane >= gap) value += earlier;
    }
    return value;
}

// Sums over the threads before this one, and over all.
struct Scan { u32 before, all; };

// The whole block calls it.
INLINE Scan scan(u32 value) {
    __shared__ u32 warp_sums[WARPS];
    const u32 lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, within_warp = running_sum(value);
    if (lane == WARP - 1) warp_sums[warp] = within_warp;
    __syncthreads();
    const u32 of_warp = lane < WARPS ? warp_sums[lane] : 0, over_warps = running_sum(of_warp);
    const u32 before_warp = __shfl_sync(WHOLE_WARP, over_warps - of_warp, warp);
    const u32 all = __shfl_sync(WHOLE_WARP, over_warps, WARP - 1);
    __syncthreads();
    return {before_warp + within_warp - value, all};
}

// The leading digits of the worst rank that is chosen, and how many of the ranks that start with them are.
struct Cut { u32 digits, chosen; };

INLINE Cut find_cut(const float* scores, u32 pools, u32 budget) {
    __shared__ u32 counts[DIGITS];
    __shared__ Cut narrowed;
    const u32 first_digit = threadIdx.x * OWN_DIGITS;
    Cut cut = {0, budget};
    for (int shift = 2 * DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        for (u32 i = 0; i < OWN_DIGITS; i++) counts[first_digit + i] = 0;
        __syncthreads();
        for (u32 first = threadIdx.x * RUN; first < pools; first += THREADS * RUN) {
            const Run run = read_run(scores, first);
#pragma unroll
            for (u32 i = 0; i < RUN; i++) {
                const u32 leading = run.ranks[i] >> shift;
                if (first + i < pools && leading / DIGITS == cut.digits) atomicAdd(&counts[leading % DIGITS], 1u);
            }
        }
        __syncthreads();

        u32 own = 0;
        for (u32 i = 0; i < OWN_DIGITS; i++) own += counts[first_digit + i];
        u32 better = scan(own).before;
        for (u32 digit = first_digit; digit < first_digit + OWN_DIGITS; digit++) {
            if (better < cut.chosen && cut.chosen <= better + counts[digit])
                narrowed = {cut.digits * DIGITS + digit, cut.chosen - better};
            better += counts[digit];
        }
        __syncthreads();
        cut = narrowed;
    }
    return cut;
}

KERNEL(const float* scores, u32 scores_stride, float* output, u32 output_stride, u32 budget, u32 position, u32 pool) {
    await_earlier_kernels();
    const u32 token = blockIdx.x, pools = (position + token + 1) / pool;
    scores += token * scores_stride;
    output += token * output_stride;
    const Cut cut = find_cut(scores, pools, budget);

    // Of the pools before `start`: those that beat the cut, and those that tie with it.
    u32 all_better = 0, all_tied = 0;
    for (u32 start = 0; start < pools; start += THREADS * RUN) {
        const u32 first = start + threadIdx.x * RUN;
        const Run run = first < pools ? read_run(scores, first) : Run{};
        auto is_better = [&](u32 i) { return first + i < pools && run.ranks[i] < cut.digits; };
        auto is_tied = [&](u32 i) { return first + i < pools && run.ranks[i] == cut.digits; };
        // One scan serves both counts: | tied | better |.
        u32 both = 0;
#pragma unroll
        for (u32 i = 0; i < RUN; i++) both += u32(is_tied(i)) << 16 | is_better(i);
        const Scan sums = scan(both);

        u32 better = all_better + (sums.before & 0xffff), tied = all_tied + (sums.before >> 16);
#pragma unroll
        for (u32 i = 0; i < RUN; i++) {
            if (is_better(i) || (is_tied(i) && tied < cut.chosen)) output[better + min(tied, cut.chosen)] = first + i;
            better += is_better(i);
            tied += is_tied(i);
        }
        all_better += sums.all & 0xffff;
        all_tied += sums.all >> 16;
    }
}
