//! Studies with a RAM cache, of the trace in [`tests`](crate::tests): its tokens use experts 0, 1, 0, 2, 1 and 0.

use std::sync::Mutex;

use hotseat_cache_policies::timing::Machine;
use hotseat_cache_policies::trace::Trace;
use serde_json::json;

use crate::tests::{column, design, trace};
use crate::{Breakdown, Error, Measure, PlannedMachine, Preset, Progress, Ranking, Source, Study, Width};

/// The lists of the device's policies and sizes, and then of RAM's. An empty one is not named.
fn try_study(trace: &Trace, lists: [&str; 4], tell: impl Fn(Progress) + Sync) -> Result<Study, Error> {
    let [policies, sizes, ram_policies, ram_sizes] = lists.map(|list| Some(list).filter(|list| !list.is_empty()));
    let mut design = design(policies, sizes);
    design.sweep_ram(ram_policies, ram_sizes)?;
    design.run(trace, Source::named("paper"), tell)
}

fn study(lists: [&str; 4]) -> Study {
    try_study(&trace(1 << 20), lists, |_| ()).unwrap()
}

#[test]
fn ram_alone_ranks_its_policies_by_disk_reads() {
    let study = study(["", "", "lru,belady", "1,2"]);
    let rows = study.rows(None);
    assert_eq!(column(&rows, "ram_policy"), ["lru", "lru", "belady", "belady"]);
    assert_eq!(column(&rows, "disk_reads"), [6, 5, 4, 3]);
    let want =
        json!({"policy": "none", "size": "0", "misses": 6, "ram_size": "2", "ram_hits": 1, "disk_bytes": 5 << 20});
    for (name, value) in want.as_object().unwrap() {
        assert_eq!(&rows[1][name], value, "{name}");
    }
    assert_eq!(column(&study.rows(Some(Breakdown::Request)), "disk_reads")[2..4], [2, 3]);

    let markdown = study.markdown();
    for words in
        ["With a RAM cache of 2 slots, ranked by disk reads", "it bounds disk reads", "no device cache", "83.3"]
    {
        assert!(markdown.contains(words), "{words}: {markdown}");
    }
    let charts = study.report().charts();
    let names: Vec<&str> = charts.iter().map(|chart| chart.name()).collect();
    assert_eq!(names[..5], ["disk-reads", "ram-misses", "speed", "time-spent", "prefetching"]);
    assert!(charts[3].svg(Width::PAGE).contains("waiting for the disk"));
    let refusal = Ranking::new(&[study], Measure::Fetches).unwrap_err();
    assert!(refusal.to_string().ends_with("it has ram-misses, disk-reads and time"), "{refusal}");
}

#[test]
fn what_is_not_named_follows_the_trace_and_the_default_says_what_it_lacks() {
    let lacking = Mutex::new(Vec::new());
    let listen = |progress: Progress| {
        if let Progress::WithoutSignal { policy, signal } = progress {
            lacking.lock().unwrap().push((policy, signal));
        }
    };
    let all = try_study(&trace(1 << 20), ["", "", "", "2"], listen).unwrap().rows(None);
    assert!(column(&all, "policy").iter().all(|policy| policy == "none") && all.len() > 10);
    assert_eq!(*lacking.lock().unwrap(), [("read-ahead", "look-ahead")]);
    assert_eq!(column(&study(["lru", "0", "", "2"]).rows(None), "ram_policy"), ["default"]);

    let ram = json!({"pools": [0], "bytes": 2 << 20, "policy": "fifo"});
    let mut text = Vec::new();
    trace(1 << 20).write(&mut text).unwrap();
    let text = String::from_utf8(text).unwrap().replacen('{', &format!("{{\"ram\":{ram},"), 1);
    let from_disk = Trace::read(text.as_bytes()).unwrap();
    let row = &try_study(&from_disk, ["", "", "recorded", ""], |_| ()).unwrap().rows(None)[0];
    // FIFO evicts 0 for 2, and so still has 1.
    assert_eq!(
        [&row["ram_size"], &row["resolved_ram_policy"], &row["disk_reads"]],
        [&json!("2MiB"), &json!("fifo"), &json!(4)]
    );
    assert!(matches!(try_study(&trace(1), ["", "", "lru", "recorded"], |_| ()), Err(Error::NoRecordedRam)));
}

#[test]
fn the_tier_that_varies_is_compared_and_both_together_pair_up() {
    // With two slots the device hits the third token, so two slots of RAM see 0, 1, 2, 1 and 0, and hit the second 1.
    let devices = study(["lru", "1,2", "lru", "2"]);
    assert_eq!(column(&devices.rows(None), "disk_reads"), [5, 4]);
    assert_eq!(devices.measure(), Measure::Fetches);
    let markdown = devices.markdown();
    assert!(markdown.contains("above a RAM cache of 2 under lru") && markdown.contains("disk reads"), "{markdown}");

    let both = study(["lru", "1,2", "lru", "1,2"]);
    let rows = both.rows(None);
    assert_eq!(column(&rows, "size"), ["1", "1", "2", "2"]);
    assert_eq!(column(&rows, "disk_reads"), [6, 5, 5, 4]);
    assert_eq!(Ranking::new(&[both], Measure::DiskReads).unwrap().standings[0].policy, "lru below lru at 2");

    let refusal = try_study(&trace(1), ["lru", "1", "belady", "2"], |_| ()).unwrap_err();
    assert!(refusal.to_string().contains("below a device cache"), "{refusal}");
}

#[test]
fn a_plans_machine_comes_back_with_an_assumed_disk_unless_it_has_one() {
    let read = |machine: serde_json::Value| PlannedMachine::from_plan(&json!({"machine": machine}).to_string());
    let describe = |machine: &Machine| Preset::describe(&read(json!(PlannedMachine::new(machine))).unwrap().machine());
    let mut cpu = Machine::without_gpu(20e9, 7e-3);
    let assumed = "no GPU, CPU 20 GB/s, rest 7 ms, disk 5 GB/s (assumed), disk latency 100 µs, read overhead 30 µs";
    assert_eq!(describe(&cpu), assumed);
    cpu.disk = 1.5e9;
    assert_eq!(describe(&cpu), "no GPU, CPU 20 GB/s, rest 7 ms, disk 1.5 GB/s, read overhead 30 µs");
    assert!(
        describe(&Machine::new(6e9, 20e9, 300e9, 4e-3))
            .starts_with("link 6, CPU 20 and GPU 300 GB/s, rest 4 ms, RAM 26")
    );

    let stopped = json!({"version": 1, "cpu_gbs": 0, "rest_ms": 1, "logits_ms": 0});
    for (machine, cause) in
        [(json!(null), "no machine"), (json!({"version": 2}), "version 2"), (stopped, "not positive")]
    {
        assert!(read(machine).unwrap_err().to_string().contains(cause), "{cause}");
    }
}
