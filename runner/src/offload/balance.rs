//! How many of a large step's absent experts to stream to the GPU, so that it and the CPU finish together.
//!
//! An expert costs the link the same however many tokens chose it, and costs the CPU in proportion to them. So the
//! busiest experts are streamed, and the CPU keeps those with the fewest tokens.

/// With fewer tokens the CPU is bound by reading an expert, and takes as long as for this many.
const MEMORY_BOUND_TOKENS: usize = 4;

/// What the parts of a layer's work cost. Only their ratios matter, so any one unit of time will do.
#[derive(Clone, Copy, Debug)]
pub(super) struct Balance {
    /// One expert crossing the link.
    pub(super) link: f64,
    /// One token passing through one expert on the CPU.
    pub(super) cpu: f64,
    /// The same on the GPU.
    pub(super) gpu: f64,
    /// Handing the step's activations to the CPU and its sum back, which is spared only if the CPU gets no expert.
    pub(super) hand_over: f64,
}

impl Balance {
    /// Takes each absent expert's number of tokens, in descending order, and returns how many of the first to stream.
    pub(super) fn experts_to_stream(&self, tokens: &[usize]) -> usize {
        let mut cpu_time: f64 = tokens.iter().map(|&tokens| self.cpu_time(tokens)).sum();
        let mut gpu_time = 0.0;
        let mut best_count = 0;
        let mut best_time = cpu_time + self.hand_over;
        for (count, &expert_tokens) in (1..).zip(tokens) {
            cpu_time -= self.cpu_time(expert_tokens);
            gpu_time += expert_tokens as f64 * self.gpu;
            let link_time = count as f64 * self.link;
            // All three work at once, but the GPU can start only when the first expert has crossed.
            let mut time = cpu_time.max(link_time).max(self.link + gpu_time);
            if count < tokens.len() {
                time += self.hand_over;
            }
            if time < best_time {
                best_count = count;
                best_time = time;
            }
        }
        best_count
    }

    fn cpu_time(&self, tokens: usize) -> f64 {
        tokens.max(MEMORY_BOUND_TOKENS) as f64 * self.cpu
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TOKENS: [usize; 5] = [100, 50, 20, 10, 1];
    const BALANCE: Balance = Balance { link: 20.0, cpu: 1.0, gpu: 0.0, hand_over: 0.0 };

    #[test]
    fn the_busiest_experts_cross_until_both_sides_take_as_long() {
        // Two take the link 40 and leave the CPU 34; a third would take the link 60.
        assert_eq!(BALANCE.experts_to_stream(&TOKENS), 2);
        assert_eq!(Balance { link: 0.1, ..BALANCE }.experts_to_stream(&TOKENS), 5);
    }

    #[test]
    fn none_cross_a_slow_link_or_to_a_slow_gpu() {
        assert_eq!(Balance { link: 200.0, ..BALANCE }.experts_to_stream(&TOKENS), 0);
        assert_eq!(Balance { link: 1.0, gpu: 2.0, ..BALANCE }.experts_to_stream(&TOKENS), 0);
    }

    #[test]
    fn all_cross_if_handing_the_activations_over_costs_more_than_the_cpu_saves() {
        // With two streamed the layer takes 40 and the hand-over. With all five it takes 100.
        assert_eq!(Balance { hand_over: 59.0, ..BALANCE }.experts_to_stream(&TOKENS), 2);
        assert_eq!(Balance { hand_over: 61.0, ..BALANCE }.experts_to_stream(&TOKENS), 5);
    }
}
