//! Running a sweep: built-in policies on threads of their own, and Python's on the thread that asked.
//!
//! The built-in policies never touch the interpreter. A Python policy stays on the calling thread, where a debugger, a
//! profiler and Ctrl-C reach it as they reach any code, and where it need not take the GIL anew for each event.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use hotseat_cache_policies::Registry;
use hotseat_lab::{Design, Progress, ranges};
use pyo3::prelude::*;

use crate::errors::{ToPython, in_python_terms};
use crate::options::Options;
use crate::policy::{PolicyClass, registry};
use crate::stop::Stop;
use crate::studies::Study;
use crate::trace::Trace;

/// How often the calling thread looks for Ctrl-C while it waits for the built-in policies.
const PATIENCE: Duration = Duration::from_millis(50);

/// Policies and sizes with their options, checked as far as they can be without a trace.
#[pyclass(frozen, module = "hotseat._native")]
pub(crate) struct Sweep {
    /// The built-in policies, if there are any.
    native: Option<Design>,
    /// The Python classes, if there are any.
    python: Option<Design>,
    /// Every policy, in the order in which they were given.
    labels: Vec<String>,
}

/// What the threads of one run share.
struct Watch {
    steps_done: AtomicU64,
    steps_in_all: AtomicU64,
    is_cancelled: AtomicBool,
    warnings: Mutex<Vec<String>>,
    /// Python's callback, which takes the two counts of steps.
    on_progress: Option<Py<PyAny>>,
}

impl Watch {
    fn hear(&self, progress: Progress) {
        match progress {
            Progress::LeftOut(reason) => self.warn(format!("left out: {}", in_python_terms(reason))),
            Progress::UnusedMachine => {
                self.warn("`machine` is not used, since the trace lacks the experts' sizes; give `token_mib`".into());
            }
            Progress::UncachedLayers { size, layers, .. } => self.warn(format!(
                "at {size}, {layers} layers always miss, since their pool would have fewer than top-k slots"
            )),
            Progress::UnusedRam { size, .. } => self.warn(format!(
                "the run kept {size} of experts in RAM, and this replay takes all to be there; give `ram_sizes=\"recorded\"` to count its reads"
            )),
            Progress::WithoutSignal { policy, signal, .. } => {
                self.warn(format!("{policy} does without the {signal} here, which it has in a live run"));
            }
            Progress::Started { steps, .. } => _ = self.steps_in_all.fetch_add(steps, Relaxed),
            Progress::Replayed { steps, .. } => _ = self.steps_done.fetch_add(steps, Relaxed),
            _ => {}
        }
        if self.is_cancelled.load(Relaxed) {
            Stop::Cancelled.unwind();
        }
    }

    /// Both halves of a sweep have the same sizes, and so the same warnings about them.
    fn warn(&self, warning: String) {
        let mut warnings = self.warnings.lock().unwrap_or_else(PoisonError::into_inner);
        if !warnings.contains(&warning) {
            warnings.push(warning);
        }
    }

    /// Makes every replay stop when it next reports its progress.
    fn cancel(&self) {
        self.is_cancelled.store(true, Relaxed);
    }

    /// Lets Python's signal handlers and its callback run.
    fn look_up(&self) -> PyResult<()> {
        Python::attach(|py| {
            py.check_signals()?;
            if let Some(callback) = &self.on_progress {
                callback.call1(py, (self.steps_done.load(Relaxed), self.steps_in_all.load(Relaxed)))?;
            }
            Ok(())
        })
    }

    /// Waits without the GIL for another thread's result.
    fn wait_for<T: Send>(&self, py: Python, receiver: &mut Receiver<T>) -> PyResult<T> {
        loop {
            // A receiver may be sent to `detach`, but not shared with it.
            let receiver = &mut *receiver;
            match py.detach(move || receiver.recv_timeout(PATIENCE)) {
                Ok(result) => return Ok(result),
                Err(RecvTimeoutError::Timeout) => self.look_up()?,
                Err(RecvTimeoutError::Disconnected) => unreachable!("the thread catches whatever stops it"),
            }
        }
    }
}

#[pymethods]
impl Sweep {
    /// `policies` and `sizes` are comma lists, as `hotseat compare` takes them.
    #[new]
    fn new(policies: Option<&str>, classes: Vec<PolicyClass>, sizes: Option<&str>, options: Options) -> PyResult<Self> {
        let design = |registry: &Registry, policies: Option<&str>| {
            let mut design = Design::new(registry, policies, sizes).to_python()?;
            options.apply_to(&mut design)?;
            Ok::<_, PyErr>(design)
        };
        if options.has_ram_cache() && !classes.is_empty() {
            // A class in either tier may be paired with any policy in the other, so the sweep is not divided.
            let mut python = design(&registry(classes), policies)?;
            python.threads = 1;
            return Ok(Self { native: None, python: Some(python), labels: Vec::new() });
        }
        let Some(list) = policies.filter(|_| !classes.is_empty()) else {
            return Ok(Self {
                native: Some(design(&Registry::builtin(), policies)?),
                python: None,
                labels: Vec::new(),
            });
        };

        let labels = ranges::expand_list(list, ',', ranges::expand_policy).to_python()?;
        let is_class = |label: &&str| classes.iter().any(|class| class.is_named_by(label));
        let (of_classes, built_in): (Vec<&str>, Vec<&str>) = labels.iter().map(String::as_str).partition(is_class);
        let native = (!built_in.is_empty()).then(|| design(&Registry::builtin(), Some(&built_in.join(","))));
        let native = native.transpose()?;
        let mut python = design(&registry(classes), Some(&of_classes.join(",")))?;
        python.threads = 1;
        Ok(Self { native, python: Some(python), labels })
    }

    /// Replays a trace, and labels the results with `name`.
    fn run(&self, py: Python, trace: &Trace, name: &str, progress: Option<Py<PyAny>>) -> PyResult<Study> {
        let watch = Watch {
            steps_done: AtomicU64::new(0),
            steps_in_all: AtomicU64::new(0),
            is_cancelled: AtomicBool::new(false),
            warnings: Mutex::default(),
            on_progress: progress,
        };
        let mut parts = self.run_parts(py, trace, name, &watch)?;
        let native = match parts.len() {
            1 => parts.pop(),
            _ => hotseat_lab::Study::join(parts, &self.labels),
        };
        Ok(Study {
            native: native.expect("the parts of a sweep differ in their policies alone"),
            warnings: watch.warnings.into_inner().unwrap_or_else(PoisonError::into_inner),
        })
    }
}

impl Sweep {
    /// The studies of the Python classes and of the built-in policies, which run side by side. If either half fails, the
    /// other is cancelled.
    fn run_parts(&self, py: Python, trace: &Trace, name: &str, watch: &Watch) -> PyResult<Vec<hotseat_lab::Study>> {
        let run = |design: &Design, hear: &(dyn Fn(Progress) + Sync)| {
            let result = Stop::catch(|| design.run(&trace.native, trace.source(name), hear));
            if !matches!(result, Ok(Ok(_))) {
                watch.cancel();
            }
            result
        };
        let results = thread::scope(|scope| -> PyResult<Vec<_>> {
            let (sender, mut receiver) = mpsc::channel();
            if let Some(design) = &self.native {
                let run_and_send = move || _ = sender.send(run(design, &|progress| watch.hear(progress)));
                thread::Builder::new().spawn_scoped(scope, run_and_send)?;
            }
            let mut results = Vec::new();
            if let Some(design) = &self.python {
                results.push(run(design, &|progress| {
                    watch.hear(progress);
                    if let Err(exception) = watch.look_up() {
                        Stop::Raised(exception).unwind();
                    }
                }));
            }
            if self.native.is_some() {
                results.push(watch.wait_for(py, &mut receiver).inspect_err(|_| watch.cancel())?);
            }
            Ok(results)
        })?;

        let mut parts = Vec::new();
        for result in results {
            match result {
                Ok(study) => parts.push(study.to_python()?),
                // The other half's result says why.
                Err(Stop::Cancelled) => {}
                Err(stop) => return Err(stop.into_exception()),
            }
        }
        watch.look_up()?;
        Ok(parts)
    }
}
