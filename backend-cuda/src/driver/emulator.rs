//! Runs the kernels' own source on the CPU, compiled as C++, with a fibre for each thread of a block.

#![expect(unsafe_code)]

use std::collections::HashMap;
use std::ffi::c_void;
use std::process::Command;
use std::sync::Mutex;

use candle_core::{CpuStorage, Result, Storage, Tensor};
use libloading::Library;

use crate::kernels::{Argument, Kernel};

const SHIM: &str = concat!(include_str!("emulator.h"), include_str!("emulated_tensor_cores.h"));

pub(crate) struct Emulator {
    folder: tempfile::TempDir,
    libraries: Mutex<HashMap<Kernel, Library>>,
    /// Applied to every kernel's source.
    edit: fn(String) -> String,
    /// If there is a list, launches are added to it instead of being run.
    listed: Mutex<Option<Vec<Launch>>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Launch {
    pub(crate) kernel: Kernel,
    pub(crate) blocks: [usize; 3],
}

impl Emulator {
    /// `None` if there is no C++ compiler.
    pub(crate) fn new(edit: fn(String) -> String) -> Option<Self> {
        let present = cfg!(target_os = "linux") && Command::new("c++").arg("--version").output().is_ok();
        present.then(|| Self {
            folder: tempfile::tempdir().unwrap(),
            libraries: Mutex::default(),
            edit,
            listed: Mutex::default(),
        })
    }

    /// The launches that `work` makes. They are not run, so they may be as large as a real model's.
    pub(crate) fn launches_of(&self, work: impl FnOnce()) -> Vec<Launch> {
        *self.listed.lock().unwrap() = Some(Vec::new());
        work();
        self.listed.lock().unwrap().take().unwrap()
    }

    fn compile(&self, kernel: Kernel, number: usize) -> Library {
        let [source, library] = ["cpp", "so"].map(|extension| self.folder.path().join(format!("{number}.{extension}")));
        let entry = "extern \"C\" void run(unsigned* grid, unsigned threads, void** arguments) { emulate(NAME, grid, threads, arguments); }";
        let fibres = format!("#define FIBRES {}", kernel.threads());
        std::fs::write(&source, format!("{fibres}\n{SHIM}\n{}\n{entry}", (self.edit)(kernel.source()))).unwrap();
        let flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-fno-strict-aliasing", "-fno-gnu-unique", "-o"];
        let mut compiler = Command::new("c++");
        // Without it every half is converted by a function call, which is most of the time that attention takes.
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("f16c") {
            compiler.arg("-mf16c");
        }
        let compiled = compiler.args(flags).args([&library, &source]).output().unwrap();
        assert!(compiled.status.success(), "{kernel:?}: {}", String::from_utf8_lossy(&compiled.stderr));
        // SAFETY: it was just built from our source, which runs nothing when it is loaded.
        unsafe { Library::new(library) }.unwrap()
    }

    pub(crate) fn launch(&self, kernel: Kernel, blocks: [usize; 3], arguments: &[Argument]) -> Result<()> {
        if let Some(listed) = &mut *self.listed.lock().unwrap() {
            listed.push(Launch { kernel, blocks });
            return Ok(());
        }
        // The lock also keeps two launches out of one kernel's shared memory.
        let mut libraries = self.libraries.lock().unwrap();
        let number = libraries.len();
        let library = libraries.entry(kernel).or_insert_with(|| self.compile(kernel, number));
        let mut values = arguments.iter().map(|argument| argument.encode(address)).collect::<Result<Vec<u64>>>()?;
        let pointers: Vec<*mut c_void> = values.iter_mut().map(|value| std::ptr::from_mut(value).cast()).collect();
        // SAFETY: `run` has this signature, and the kernel touches only the tensors that it is given.
        unsafe {
            let run = library.get::<unsafe extern "C" fn(*const u32, u32, *const *mut c_void)>(b"run").unwrap();
            run(blocks.map(|blocks| blocks as u32).as_ptr(), kernel.threads(), pointers.as_ptr());
        }
        Ok(())
    }
}

fn address(tensor: &Tensor) -> Result<u64> {
    Ok(match &*tensor.storage_and_layout().0 {
        Storage::Cpu(CpuStorage::U8(values)) => values.as_ptr().expose_provenance(),
        Storage::Cpu(CpuStorage::U32(values)) => values.as_ptr().expose_provenance(),
        Storage::Cpu(CpuStorage::F16(values)) => values.as_ptr().expose_provenance(),
        Storage::Cpu(CpuStorage::F32(values)) => values.as_ptr().expose_provenance(),
        _ => candle_core::bail!("no kernel takes {:?}", tensor.dtype()),
    } as u64)
}
