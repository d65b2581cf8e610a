// One dimension of a head whose first `pairs` pairs are rotated. `cosines` is followed by as many sines.
INLINE float rotated(const float* head, const float* cosines, u32 pairs, bool halves, u32 dim) {
    if (dim >= 2 * pairs) return head[dim];
    const bool is_second = halves ? dim >= pairs : dim % 2;
    const u32 gap = halves ? pairs : 1, pair = halves ? dim - is_second * pairs : dim / 2;
    return head[dim] * cosines[pair] + (is_second ? head[dim - gap] : -head[dim + gap]) * cosines[pairs + pair];
}

