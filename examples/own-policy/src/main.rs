//! Every `hotseat` command, with one more policy: LRU that admits an expert only on its second miss in a short time.

use std::process::ExitCode;

use hotseat::policies::{Event, Key, Lists, Policy, PolicyKind, Slots};

struct SecondMiss {
    recency: Lists,
    last_missed: Vec<Option<u64>>,
    window: u64,
}

impl Policy for SecondMiss {
    fn decode(&mut self, event: &Event, slots: &mut Slots) {
        event.hits.iter().for_each(|&hit| self.recency.push(event.pool, hit));
        for &miss in event.misses {
            let earlier = self.last_missed[miss.index()].replace(event.step);
            if earlier.is_some_and(|step| event.step - step <= self.window)
                && let Ok(victim) = slots.admit_over(miss, || self.recency.oldest_except(event.pool, event.keys))
            {
                self.recency.replace(victim, event.pool, miss);
            }
        }
    }

    fn adopt(&mut self, key: Key, pool: usize) {
        self.recency.push(pool, key);
    }
}

fn kind() -> PolicyKind {
    PolicyKind::new("second-miss", "LRU, but one miss is not enough to be admitted.", |setup| SecondMiss {
        recency: Lists::new(setup.geometry.keys(), setup.geometry.pools().len()),
        last_missed: vec![None; setup.geometry.keys()],
        window: setup.parameter("window") as u64,
    })
    .whole_parameter("window", 2, 1..=1_000_000, "the most tokens between the two misses")
}

fn main() -> ExitCode {
    hotseat::App::default().policy(kind()).run()
}

#[test]
fn keeps_the_invariants() {
    let mut registry = hotseat::policies::Registry::builtin();
    registry.register(kind());
    hotseat::policies::testing::check_policy(&registry.resolve("second-miss").unwrap());
}
