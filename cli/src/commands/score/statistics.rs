//! Means and percentiles of values that are seen once each, in memory that does not grow with their number.

use std::collections::BTreeMap;

/// A figure and its standard error.
#[derive(Clone, Copy)]
pub(super) struct Estimate {
    pub(super) value: f64,
    pub(super) error: f64,
}

impl Estimate {
    /// e to this figure, with the error carried over to first order.
    pub(super) fn exp(self) -> Self {
        let value = self.value.exp();
        Self { value, error: value * self.error }
    }
}

/// A running mean, by Welford's method.
#[derive(Default)]
pub(super) struct Mean {
    count: usize,
    mean: f64,
    /// The sum of each value's squared distance from the mean.
    squares: f64,
}

impl Mean {
    pub(super) fn add(&mut self, value: f64) {
        self.count += 1;
        let from_old_mean = value - self.mean;
        self.mean += from_old_mean / self.count as f64;
        self.squares += from_old_mean * (value - self.mean);
    }

    pub(super) fn count(&self) -> usize {
        self.count
    }

    pub(super) fn mean(&self) -> f64 {
        self.mean
    }

    /// The mean, with the error that it has if the values are independent. That of a single value is given as 0.
    pub(super) fn estimate(&self) -> Estimate {
        let count = self.count as f64;
        let error = if self.count > 1 { (self.squares / (count - 1.0) / count).sqrt() } else { 0.0 };
        Estimate { value: self.mean, error }
    }
}

/// Values in bins, for their percentiles. A bin holds the floats that agree in their sign, their exponent and the first
/// 11 bits of their fraction. So its values are within 0.05% of each other, and there are at most 2²⁰ bins.
#[derive(Default)]
pub(super) struct Histogram {
    /// In the order of their values.
    bins: BTreeMap<i32, Bin>,
    count: usize,
}

struct Bin {
    count: usize,
    least: f32,
    most: f32,
}

impl Histogram {
    /// The last bits of a float's 23-bit fraction, which do not choose its bin.
    const IGNORED_BITS: u32 = 12;

    pub(super) fn add(&mut self, value: f32) {
        // The bits of positive floats are in the order of the floats.
        let magnitude = (value.abs().to_bits() >> Self::IGNORED_BITS) as i32;
        let key = if value < 0.0 { -magnitude } else { magnitude };
        let bin = self.bins.entry(key).or_insert(Bin { count: 0, least: value, most: value });
        bin.count += 1;
        bin.least = bin.least.min(value);
        bin.most = bin.most.max(value);
        self.count += 1;
    }

    /// Interpolates between the two nearest values, as llama-perplexity and NumPy do. 0 gives the least value and 100 the
    /// largest, both exactly. There must be a value.
    pub(super) fn percentile(&self, percent: f64) -> f64 {
        let rank = percent / 100.0 * (self.count - 1) as f64;
        let below = self.sorted_value(rank.floor() as usize);
        let above = self.sorted_value(rank.ceil() as usize);
        below + rank.fract() * (above - below)
    }

    /// The value that would have this index if all were sorted. Those of a bin are taken to be evenly spread.
    fn sorted_value(&self, mut index: usize) -> f64 {
        for bin in self.bins.values() {
            if index < bin.count {
                let along = index as f64 / (bin.count - 1).max(1) as f64;
                return f64::from(bin.least) + along * f64::from(bin.most - bin.least);
            }
            index -= bin.count;
        }
        unreachable!("the index is below the number of values")
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn a_mean_has_the_standard_error_of_a_sample() {
        let mut mean = Mean::default();
        mean.add(2.0);
        assert_eq!(mean.estimate().error, 0.0);
        for value in [4.0, 4.0, 10.0] {
            mean.add(value);
        }
        // The squared distances from 5 add up to 36, so the sample's variance is 12 and that of its mean 3.
        assert_eq!(mean.mean(), 5.0);
        assert!((mean.estimate().error - 3f64.sqrt()).abs() < 1e-12);
    }

    #[test]
    fn percentiles_of_a_few_values_are_interpolated() {
        let mut histogram = Histogram::default();
        for value in [8.0, -2.0, 0.0, -4.0, 1.0] {
            histogram.add(value);
        }
        assert_eq!(
            [0.0, 12.5, 50.0, 87.5, 100.0].map(|percent| histogram.percentile(percent)),
            [-4.0, -3.0, 0.0, 4.5, 8.0]
        );
    }

    #[test]
    fn percentiles_of_many_values_are_near_those_of_the_sorted_list_and_take_few_bins() {
        let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(1);
        let mut values: Vec<f32> = (0..100_001).map(|_| rng.random_range(-3f32..0.0).exp()).collect();
        let mut histogram = Histogram::default();
        for &value in &values {
            histogram.add(value);
        }
        values.sort_by(f32::total_cmp);
        for per_mille in [0, 1, 10, 500, 990, 999, 1000] {
            let exact = f64::from(values[100 * per_mille]);
            assert!((histogram.percentile(per_mille as f64 / 10.0) / exact - 1.0).abs() < 5e-4, "{per_mille}");
        }
        // The values span less than five powers of two.
        assert!(histogram.bins.len() <= 5 * 2048);
    }
}
