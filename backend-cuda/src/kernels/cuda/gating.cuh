// Every activation in one form, as `Gating` in the back ends' API defines it.
#define GATING_PARAMETERS float slope, float limit, float shift, float cubic, u32 times_gate
#define GATING Gating{slope, limit, shift, cubic, times_gate}

struct Gating {
    float slope, limit, shift, cubic;
    u32 times_gate;

    // Not `fminf`, which would hide a NaN.
    INLINE float at_most(float value) const { return value > limit ? limit : value; }

    INLINE float apply(float gate, float up) const {
        gate = at_most(gate);
        up = -at_most(-at_most(up));
        return (times_gate ? gate : 1) * sigmoid(slope * gate * (1 + cubic * gate * gate)) * (up + shift);
    }
};
