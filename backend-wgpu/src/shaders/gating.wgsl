// Every activation function in one form, which `op::Gating` describes.
struct Gating { slope: f32, limit: f32, shift: f32, times_gate: u32, cubic: f32 }

fn gated(how: Gating, gate: f32, up: f32) -> f32 {
    let held = min(gate, how.limit);
    let steepness = how.slope * (1.0 + how.cubic * held * held);
    let factor = select(1.0, held, how.times_gate != 0u) * sigmoid(steepness * held);
    return factor * (clamp(up, -how.limit, how.limit) + how.shift);
}
