//! Signals, closed pipes and full disks lose nothing.

use std::io::Read;
use std::process::Child;

use crate::*;

/// A reply that has begun, and would go on for hours.
fn endless(bench: &Bench) -> Child {
    let mut command =
        bench.command("run -m . -dev cpu -t 1 -p hi --ignore-eos -c 1000000 --trace t.jsonl.gz --stats s.json");
    let mut process = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    process.stdout.as_mut().unwrap().read_exact(&mut [0; 32]).unwrap();
    process
}

#[test]
fn ctrl_c_and_a_closed_pipe_end_quietly_with_the_trace_and_statistics_whole() {
    for (is_interrupted, status) in [(true, 130), (false, 0)] {
        let bench = Bench::new();
        let mut process = endless(&bench);
        if is_interrupted {
            signal(&process, "INT")
        } else {
            drop(process.stdout.take())
        }
        let done = process.wait_with_output().unwrap();
        assert!(
            done.status.code() == Some(status) && !String::from_utf8_lossy(&done.stderr).contains("error"),
            "{done:?}"
        );
        let replayed = bench.run("compare t.jsonl.gz --policies lru --sizes 9 -o json");
        assert_eq!(
            serde_json::from_str::<Value>(&replayed.out).unwrap()[0]["steps"],
            read_json(&bench.path("s.json"))["decode"]["tokens"]
        );
        assert!(!replayed.err.contains("warning"), "{}", replayed.err);
    }
}

#[test]
fn a_kill_leaves_the_old_file_and_a_usable_trace() {
    let bench = Bench::new();
    bench.write("s.json", "old");
    let mut process = endless(&bench);
    process.kill().and_then(|()| process.wait()).unwrap();
    assert_eq!(std::fs::read(bench.path("s.json")).unwrap(), b"old");
    assert!(bench.json("compare t.jsonl.gz --policies lru --sizes 9 -o json")[0]["steps"].as_u64() > Some(5));
}

#[test]
fn a_full_disk_leaves_the_old_file_or_none() {
    let bench = Bench::new();
    bench.run("run -m . -dev cpu -p hi -n 9 --ignore-eos --trace t.jsonl");
    bench.write("r.html", "old");
    for line in ["compare t.jsonl --report r.html", "run -m . -dev cpu -p hi -n 1 --quantize q8_0"] {
        let mut limited = Command::new("sh");
        limited.args(["-c", &format!("trap '' XFSZ; ulimit -f 8; exec \"$0\" {line}"), env!("CARGO_BIN_EXE_hotseat")]);
        let done = limited.current_dir(bench.path("")).env("HOTSEAT_CACHE", bench.path("cache")).output().unwrap();
        assert!(
            done.status.code() == Some(1) && String::from_utf8_lossy(&done.stderr).contains("too large"),
            "{done:?}"
        );
    }
    assert_eq!(std::fs::read(bench.path("r.html")).unwrap(), b"old");
    assert!(
        bench
            .path("cache/quantized")
            .read_dir()
            .unwrap()
            .all(|file| file.unwrap().path().extension().unwrap() == "lock")
    );

    // Two processes may then make the same file at once.
    let quantise = || bench.run("run -m . -dev cpu -p hi -n 9 -s 1 --quantize q8_0").out;
    std::thread::scope(|scope| {
        let other = scope.spawn(quantise);
        assert_eq!(quantise(), other.join().unwrap());
    });
}

#[test]
fn a_warning_into_a_closed_pipe_stops_nothing() {
    let bench = Bench::new();
    let line = "compare --token-mib 1 --hit-rate 0";
    let with_warning = || {
        let mut command = bench.command(line);
        command.env("LLAMA_ARG_THREADS", "many");
        command
    };
    let heard = with_warning().output().unwrap();
    assert!(heard.stderr.starts_with(b"warning: LLAMA_ARG_THREADS is ignored: "), "{heard:?}");

    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let unheard = with_warning().stderr(writer).output().unwrap();
    assert!(unheard.status.success(), "{unheard:?}");
    assert_eq!(unheard.stdout, heard.stdout);
}
