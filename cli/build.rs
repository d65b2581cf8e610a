//! Tells `bench` which commit it was built from, in `HOTSEAT_COMMIT` and `HOTSEAT_COMMIT_COUNT`.
//!
//! They are left unset where no commit describes the sources. They are also unset in a debug build, which nobody
//! times, so that a commit does not make `cargo test` compile anything.

use std::path::{Path, PathBuf};
use std::process::Command;

/// The workspace's crates that the program is not built from. A change to one must not build it again.
const OUTSIDE_THE_PROGRAM: [&str; 4] = ["benches", "fuzz", "python", "test-models"];

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if std::env::var("PROFILE").as_deref() != Ok("release") {
        return;
    }
    // A package goes first, since it may have been unpacked inside someone else's repository.
    if let Ok(record) = std::fs::read_to_string(".cargo_vcs_info.json") {
        if let Some(commit) = commit_of_package(&record) {
            println!("cargo::rustc-env=HOTSEAT_COMMIT={commit}");
        }
    } else if let Some(commit) = commit_of_checkout() {
        println!("cargo::rustc-env=HOTSEAT_COMMIT={commit}");
        // A shallow clone, which is what CI usually has, would count only the commits that it holds.
        if git(&["rev-parse", "--is-shallow-repository"]).as_deref() == Some("false")
            && let Some(count) = git(&["rev-list", "--count", "HEAD"])
        {
            println!("cargo::rustc-env=HOTSEAT_COMMIT_COUNT={count}");
        }
    }
}

/// `cargo package` writes `{"git": {"sha1": "..."}, ...}`, and adds `"dirty": true` if there were uncommitted changes.
fn commit_of_package(record: &str) -> Option<&str> {
    if record.contains(r#""dirty": true"#) {
        return None;
    }
    record.split('"').skip_while(|&word| word != "sha1").nth(2)
}

/// The commit that is checked out, unless the sources have changed since. Cargo is told what to watch for either.
fn commit_of_checkout() -> Option<String> {
    git(&["ls-files", "--error-unmatch", "build.rs"])?;
    let branch = git(&["rev-parse", "--symbolic-full-name", "HEAD"])?;
    for name in ["HEAD", "logs/HEAD", &branch] {
        watch(Path::new(&git(&["rev-parse", "--git-path", name])?));
    }

    let mut sources = vec![PathBuf::from("../Cargo.toml"), PathBuf::from("../Cargo.lock")];
    for member in std::fs::read_dir("..").ok()?.flatten() {
        let is_in_program = !OUTSIDE_THE_PROGRAM.iter().any(|&name| member.file_name() == name);
        if is_in_program && member.path().join("Cargo.toml").exists() {
            sources.extend(["Cargo.toml", "src"].map(|name| member.path().join(name)));
        }
    }
    let mut status = vec!["status", "--porcelain", "--untracked-files=no", "--"];
    for source in &sources {
        watch(source);
        status.push(source.to_str()?);
    }
    if git(&status)?.is_empty() { git(&["rev-parse", "HEAD"]) } else { None }
}

fn watch(path: &Path) {
    // Cargo takes a path that does not exist as changed, at every build.
    if path.exists() {
        println!("cargo::rerun-if-changed={}", path.display());
    }
}

fn git(arguments: &[&str]) -> Option<String> {
    let done = Command::new("git").arg("--no-optional-locks").args(arguments).output().ok()?;
    done.status.success().then(|| String::from_utf8_lossy(&done.stdout).trim().to_owned())
}
