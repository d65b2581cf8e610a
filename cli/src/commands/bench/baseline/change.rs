//! The change from one mean speed to another, with its 95% confidence interval.
//!
//! The two runs are independent. To first order, the squared relative errors of their means add up to that of their
//! ratio (the delta method). Student's t widens it, with Welch and Satterthwaite's degrees of freedom.

use std::fmt;

use statrs::distribution::{ContinuousCDF, StudentsT};

/// A row's tokens a second, over its repetitions.
#[derive(Clone, Copy)]
pub(super) struct Speed {
    pub(super) mean: f64,
    /// The samples' standard deviation.
    pub(super) deviation: f64,
    pub(super) repetitions: usize,
}

impl Speed {
    /// The square of the mean's standard error, as a share of the mean.
    fn relative_variance(self) -> f64 {
        (self.deviation / self.mean).powi(2) / self.repetitions as f64
    }

    /// Its term in the denominator of Welch and Satterthwaite's formula.
    fn welch_term(self) -> f64 {
        self.relative_variance().powi(2) / (self.repetitions - 1) as f64
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Change {
    pub(crate) baseline_ts: f64,
    /// It is negative if the new speed is lower.
    pub(crate) percent: f64,
    /// Half the interval's width, in percentage points. There is none if either run had only one repetition.
    margin: Option<f64>,
}

impl Change {
    pub(super) fn between(baseline: Speed, new: Speed) -> Self {
        let ratio = new.mean / baseline.mean;
        let has_spread = baseline.repetitions > 1 && new.repetitions > 1;
        let margin = has_spread.then(|| 100.0 * ratio * relative_margin(baseline, new));
        Self { baseline_ts: baseline.mean, percent: 100.0 * (ratio - 1.0), margin }
    }

    pub(crate) fn low_percent(&self) -> Option<f64> {
        Some((self.percent - self.margin?).max(-100.0))
    }

    pub(crate) fn high_percent(&self) -> Option<f64> {
        Some(self.percent + self.margin?)
    }

    /// Whether even the fast end of the interval is a loss of more than this. With no interval, the change itself counts.
    pub(crate) fn is_slower_by(&self, percent: f64) -> bool {
        self.high_percent().unwrap_or(self.percent) < -percent
    }
}

/// How far the ratio of two means could be off, as a share of it.
fn relative_margin(baseline: Speed, new: Speed) -> f64 {
    // Beyond this the quantile changes by less than one part in 10,000, and inverting the distribution loses accuracy.
    const MOST_FREEDOM: f64 = 20_000.0;
    let variance = baseline.relative_variance() + new.relative_variance();
    if variance == 0.0 {
        return 0.0;
    }
    let freedom = variance.powi(2) / (baseline.welch_term() + new.welch_term());
    let distribution = StudentsT::new(0.0, 1.0, freedom.min(MOST_FREEDOM));
    distribution.map_or(f64::INFINITY, |distribution| distribution.inverse_cdf(0.975) * variance.sqrt())
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:+.1}%", self.percent)?;
        match self.low_percent().zip(self.high_percent()) {
            Some((low, high)) => write!(f, " ({low:+.1} to {high:+.1})"),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_interval_is_scipys() {
        // For old = [100, 104, 98, 101, 97] and new = [88, 93, 89], the margin is 90 times the upper end of
        // scipy.stats.ttest_ind(old / mean(old), new / mean(new), equal_var=False).confidence_interval().
        let old = Speed { mean: 100.0, deviation: 7.5f64.sqrt(), repetitions: 5 };
        let new = Speed { mean: 90.0, deviation: 7f64.sqrt(), repetitions: 3 };
        let change = Change::between(old, new);
        assert!((change.margin.unwrap() - 5.193251136).abs() < 1e-6, "{:?}", change.margin);
        assert_eq!(change.to_string(), "-10.0% (-15.2 to -4.8)");
        assert!(change.is_slower_by(4.0) && !change.is_slower_by(5.0));
    }

    #[test]
    fn against_an_exact_baseline_the_interval_is_that_of_one_mean() {
        // The standard error is 4 / 2, and tables give 3.182 for three degrees of freedom.
        let exact = Speed { mean: 200.0, deviation: 0.0, repetitions: 9 };
        let change = Change::between(exact, Speed { mean: 250.0, deviation: 4.0, repetitions: 4 });
        assert_eq!(change.to_string(), "+25.0% (+21.8 to +28.2)");
        assert_eq!(Change::between(exact, exact).to_string(), "+0.0% (+0.0 to +0.0)");
    }

    #[test]
    fn one_repetition_has_no_interval_and_is_judged_by_its_change() {
        let old = Speed { mean: 100.0, deviation: 30.0, repetitions: 5 };
        let change = Change::between(old, Speed { mean: 75.0, deviation: 0.0, repetitions: 1 });
        assert_eq!(change.to_string(), "-25.0%");
        assert!(change.is_slower_by(24.0) && !change.is_slower_by(25.0));
    }
}
