//! The report on machines whose devices are stand-ins. No time is compared with anything.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use clap::Parser;
use hotseat_backend_api::{Backend, DeviceInfo, DeviceKind, Error, OpenOptions, Plugin, Result};
use hotseat_backend_cpu::CpuPlugin;
use hotseat_backend_cuda::CandleCpuPlugin;
use hotseat_benches::{Rig, Rigs, Sizes, kernels};
use serde_json::{Value, json};

use crate::gpu::Family;
use crate::host_time::covered;
use crate::report::{Report, figure, without_paths};
use crate::{Args, check_machine};

/// A back end with at most one device, which computes on the CPU.
struct Fake {
    name: &'static str,
    kind: Option<DeviceKind>,
    /// Called with the number of earlier attempts to open the device.
    before_open: fn(usize) -> Result<()>,
    opened: AtomicUsize,
}

fn fake(name: &'static str, kind: Option<DeviceKind>, before_open: fn(usize) -> Result<()>) -> Family {
    Family::new(|| Fake { name, kind, before_open, opened: AtomicUsize::new(0) })
}

impl Plugin for Fake {
    fn name(&self) -> &'static str {
        self.name
    }

    fn devices(&self) -> Vec<DeviceInfo> {
        Vec::from_iter(self.kind.map(|kind| DeviceInfo::new(format!("{}0", self.name), "A card", kind)))
    }

    fn trouble(&self) -> Option<String> {
        self.kind.is_none().then(|| "install a driver".into())
    }

    fn open(&self, device: &DeviceInfo, options: &OpenOptions) -> Result<Box<dyn Backend>> {
        (self.before_open)(self.opened.fetch_add(1, Ordering::Relaxed))?;
        CpuPlugin.open(device, options)
    }
}

struct Outcome {
    text: String,
    failed_sections: usize,
}

impl Outcome {
    fn of(families: &[Family], arguments: &str) -> Self {
        let mut out = Vec::new();
        let mut report = Report::new(&mut out);
        check_machine(&mut report, families, &Args::parse_from(arguments.split(' ')));
        let failed_sections = report.finish().unwrap();
        Self { text: String::from_utf8(out).unwrap(), failed_sections }
    }

    #[track_caller]
    fn assert_has(&self, part: &str) {
        assert!(self.text.contains(part), "`{part}` is not in:\n{}", self.text);
    }

    /// The first figure in the last row with this name.
    fn figure_of(&self, name: &str) -> f64 {
        let row = self.text.lines().rfind(|line| line.starts_with(&format!("| {name}"))).expect(&self.text);
        row.split('|').nth(2).unwrap().trim().parse().expect(&self.text)
    }
}

#[test]
fn without_a_gpu_it_describes_the_machine_and_each_trouble_and_fails() {
    let families = [fake("absent", None, |_| Ok(())), fake("soft", Some(DeviceKind::Software), |_| Ok(()))];
    let outcome = Outcome::of(&families, "gpu-check");
    outcome.assert_has("- RAM: ");
    outcome.assert_has("- absent: install a driver\n- `soft0`: A card (software)\n\n**Failed:** no GPU was found");
    assert_eq!(outcome.failed_sections, 1);
}

#[test]
fn a_gpu_that_fails_or_panics_does_not_keep_the_next_from_being_checked() {
    let untrusted = |_| {
        let reason = "/home/ada/kernel.cu\ngives 5".into();
        Err(Error::Untrusted { device: "first0".into(), reason, remedy: "update it".into() })
    };
    let discrete = Some(DeviceKind::Discrete);
    let families = [fake("first", discrete, untrusted), fake("second", discrete, |_| panic!("the driver is gone"))];
    let outcome = Outcome::of(&families, "gpu-check");
    outcome.assert_has("**Failed:** first0 cannot be trusted: PATH gives 5; update it");
    outcome.assert_has("**Failed:** a panic: the driver is gone");
    assert_eq!(outcome.failed_sections, 2);
}

#[test]
fn the_kernels_are_timed_and_labelled_even_after_a_section_has_failed() {
    // The second opening is for the bandwidth.
    let lost_once = |earlier| match earlier {
        1 => Err(Error::Device { device: "soft0".into(), detail: "it was lost".into() }),
        _ => Ok(()),
    };
    let families = [fake("soft", Some(DeviceKind::Software), lost_once)];
    let outcome = Outcome::of(&families, "gpu-check --device soft0 --quick --only kernels");
    outcome.assert_has("### soft0: bandwidth (software adapter)\n\n**Failed:** soft0 failed: it was lost");
    for kernel in ["8 experts", "latent attention", "product, F16", "attention up to", "delta rule"] {
        assert!(outcome.figure_of(kernel) > 0.0, "{kernel}");
    }
    outcome.assert_has("| 100% |");
    outcome.assert_has("| scaled gate | ");
    assert_eq!(outcome.failed_sections, 1, "{}", outcome.text);
}

fn json_report(families: &[Family], arguments: &str) -> Value {
    let args = Args::parse_from(format!("gpu-check -o json {arguments}").split(' '));
    json!(crate::json::Report::measure(families, &args))
}

#[test]
fn every_operation_has_a_kernel_that_a_back_end_takes() {
    // `Op::check` has an arm for each.
    let source = include_str!("../../../../backend-api/src/op/mod.rs");
    let arms = source.lines().filter_map(|line| line.trim().strip_prefix("Op::")?.split_once("(op) =>"));
    let all: BTreeSet<String> = arms.map(|(name, _)| name.into()).collect();

    let cpu = &CpuPlugin.devices()[0];
    let mut rigs = Rigs::new(&CpuPlugin, cpu);
    rigs.sizes = Sizes::TINY;
    let mut timed = BTreeSet::new();
    let mut names = BTreeSet::new();
    for kernel in kernels() {
        let first = rigs.run(|rig| {
            let case = kernel.set_up(rig)?;
            if rig.supports(&case.ops) {
                rig.time(&case.ops)?;
            }
            Ok(format!("{:?}", case.ops[0]))
        });
        timed.insert(first.expect(&kernel.name).split('(').next().unwrap().to_owned());
        assert!(names.insert(kernel.name));
    }
    assert_eq!(timed, all);
}

/// The CUDA back end on candle's CPU device runs its own checks and bookkeeping, though none of its kernels.
#[test]
fn the_cuda_back_end_takes_every_kernel() {
    let device = &CandleCpuPlugin.devices()[0];
    let mut rigs = Rigs::new(&CandleCpuPlugin, device);
    rigs.sizes = Sizes::TINY;
    for kernel in kernels() {
        let run = |rig: &mut Rig| {
            let case = kernel.set_up(rig)?;
            rig.time(&case.ops[..1])
        };
        rigs.run(run).expect(&kernel.name);
    }
}

#[test]
fn json_has_the_same_rows_and_keys_for_a_device_that_works_and_one_that_does_not() {
    let lost = |_| Err(Error::Device { device: "lost0".into(), detail: "see /home/ada/log".into() });
    let software = Some(DeviceKind::Software);
    let families = [fake("soft", software, |_| Ok(())), fake("lost", software, lost)];
    let works = json_report(&families, "--device soft0 --quick --only kernels");
    let fails = json_report(&families, "--device lost0 --quick --only kernels");
    assert!(works["version"] == 1 && works["passed"] == true && fails["passed"] == false, "{works}");
    assert_eq!(works["devices"][0]["caveat"], "software adapter");
    assert_eq!(fails["devices"][0]["results"][0]["reason"], "lost0 failed: see PATH");

    let results = |report: &Value| report["devices"][0]["results"].as_array().unwrap().clone();
    let form = |result: Value| (result["name"].clone(), Vec::from_iter(result.as_object().unwrap().keys().cloned()));
    assert!(results(&works).into_iter().map(form).eq(results(&fails).into_iter().map(form)));

    // 128 rows of 2,048 weights, in blocks of 256 weights and 144 bytes.
    let product = results(&works).into_iter().find(|result| result["name"] == "matmul/Q4_K/decode").unwrap();
    let bytes = product["value"].as_f64().unwrap() * product["microseconds"].as_f64().unwrap() * 1e3;
    assert!(product["unit"] == "GB/s" && (bytes / f64::from(128 * 8 * 144) - 1.0).abs() < 2e-3, "{product}");
}

#[test]
fn the_json_workload_is_the_same_whatever_the_card() {
    let lost = |_| Err(Error::Invalid("it is not opened".into()));
    let families = [fake("big", Some(DeviceKind::Discrete), lost), fake("small", Some(DeviceKind::Integrated), lost)];
    let devices = json_report(&families, "--quick")["devices"].take();
    assert!(devices[0]["workload"]["name"] == "standard" && devices[0]["workload"] == devices[1]["workload"]);
    assert!(Args::parse_from(["gpu-check", "-o", "json", "--layers", "2"]).check().is_err());

    let report = json_report(&[fake("soft", Some(DeviceKind::Software), |_| Ok(()))], "--quick");
    assert!(report["passed"] == false && report["errors"][0].as_str().unwrap().starts_with("no GPU was found"));
}

#[test]
fn paths_are_left_out_and_units_are_not() {
    let home = r"C:\Users\Ada Lovelace";
    let text = r#"3 GB/s, 1 / 2: "C:\Users\Ada Lovelace\a.dll" (D:\ada\b.dll), file=/srv/ada/c.so; \\nas\ada"#;
    assert_eq!(without_paths(text, home), r#"3 GB/s, 1 / 2: "PATH" (PATH), file=PATH; PATH"#);
}

#[test]
fn time_in_overlapping_spans_counts_once() {
    let origin = Instant::now();
    let span = |start, end| origin + Duration::from_secs(start)..origin + Duration::from_secs(end);
    assert_eq!(covered(&[span(10, 12), span(0, 5), span(1, 2), span(4, 7)]), Duration::from_secs(9));
    assert_eq!(covered(&[]), Duration::ZERO);
}

#[test]
fn figures_keep_three_digits() {
    assert_eq!([0.0, 0.001234, 1.5, 45.67, 1234.5].map(figure), ["0", "0.00123", "1.50", "45.7", "1234"]);
}
