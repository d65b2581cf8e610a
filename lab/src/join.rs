//! One study from several that were run apart.

use std::collections::{HashMap, VecDeque};

use crate::{Contender, Study};

impl Study {
    /// One study with the policies of several, in the order of their `labels`. It serves a caller that must run some
    /// policies apart from the others, such as on its own thread.
    ///
    /// There is none unless the parts differ in their policies alone, and `labels` lists exactly those.
    pub fn join(parts: Vec<Self>, labels: &[String]) -> Option<Self> {
        let mut by_label: HashMap<String, VecDeque<Contender>> = HashMap::new();
        let mut whole: Option<Self> = None;
        for mut part in parts {
            for contender in part.contenders.drain(..) {
                by_label.entry(contender.label.clone()).or_default().push_back(contender);
            }
            match &whole {
                Some(first) if !first.has_the_setting_of(&part) => return None,
                Some(_) => {}
                None => whole = Some(part),
            }
        }
        let mut whole = whole?;
        for label in labels {
            whole.contenders.push(by_label.get_mut(label)?.pop_front()?);
        }
        by_label.values().all(VecDeque::is_empty).then_some(whole)
    }

    /// Whether the two have the same trace, sizes, conditions and machine.
    fn has_the_setting_of(&self, other: &Self) -> bool {
        let sizes = |study: &Self| -> Vec<_> { study.layouts.iter().map(|layout| layout.size.clone()).collect() };
        self.header == other.header
            && self.tier == other.tier
            && self.uses == other.uses
            && sizes(self) == sizes(other)
            && self.conditions == other.conditions
            && self.machine == other.machine
            && self.token_bytes == other.token_bytes
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use hotseat_cache_policies::Registry;
    use hotseat_cache_policies::trace::Trace;

    use crate::{Design, Source, Study};

    fn study(policies: &str, sizes: &str) -> Study {
        let trace = Trace::synthetic(2, 8, 2, 30, 0).unwrap();
        let mut design = Design::new(&Registry::builtin(), Some(policies), Some(sizes)).unwrap();
        design.threads = 1;
        let caller = thread::current().id();
        design.run(&trace, Source::named("synthetic"), |_| assert_eq!(thread::current().id(), caller)).unwrap()
    }

    #[test]
    fn parts_that_ran_on_the_callers_thread_join_to_the_whole_study() {
        let labels = ["lru", "fifo", "belady"].map(String::from);
        let joined = Study::join(vec![study("lru,belady", "4,6"), study("fifo", "4,6")], &labels).unwrap();
        assert_eq!(joined.rows(None), study("lru,fifo,belady", "4,6").rows(None));

        assert!(Study::join(vec![study("lru,belady", "4,6"), study("fifo", "4")], &labels).is_none());
        assert!(Study::join(vec![study("lru,belady", "4"), study("fifo,arc", "4")], &labels).is_none());
        assert!(Study::join(vec![study("lru,belady", "4")], &labels).is_none());
    }
}
