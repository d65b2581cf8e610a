// Each weight type unpacks one group of 32 weights of one row of a tile. Word w of a block of row r is at 8w + r, so
// neighbouring threads read neighbouring words.

// weight = scale × quant − minimum, with signed quants, and a scale and a minimum for each 16.
struct alignas(16) QuantisedWeights { int quants[8]; float scales[2], minimums[2]; };
// activation = scale × quant. With the sum of all 32 activations, and of each 16.
struct alignas(16) QuantisedActivations { int quants[8]; float scale, sum, sums[2]; };
// Padded, so that neighbours in shared memory fall in different banks.
struct alignas(16) Floats { float values[32], unused[4]; };

INLINE float dot(const QuantisedWeights& w, const QuantisedActivations& x) {
    int sums[2] = {0, 0};
#pragma unroll
    for (u32 quad = 0; quad < 8; quad++) sums[quad / 4] = __dp4a(w.quants[quad], x.quants[quad], sums[quad / 4]);
    float product = x.scale * (w.scales[0] * sums[0] + w.scales[1] * sums[1]);
    return product - w.minimums[0] * x.sums[0] - w.minimums[1] * x.sums[1];
}

INLINE float dot(const Floats& w, const Floats& x) {
    float sum = 0;
#pragma unroll
    for (u32 i = 0; i < 32; i++) sum += w.values[i] * x.values[i];
    return sum;
}
