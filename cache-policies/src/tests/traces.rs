//! Each format, as programs write it and as people save it.

use std::io::Write;

use super::*;
use crate::trace::{Control, Phase, Trace};

const JSONL: &str = r#"{"format":"hotseat-trace","version":1,"model":"m","layers":3,"experts":300,"top_k":2,"expert_bytes":[70,0,90]}
{"request":0,"phase":"prefill","tokens":[17,90000],"experts":[[[3,1],[],[0,7]],[[3,4],[],[7,2]]]}
{"request":0,"phase":"decode","tokens":[5],"experts":[[[4,299],[],[7,10]]]}
{"request":0,"phase":"decode","tokens":[6],"experts":[[[1,4],[],[2,7]]]}
"#;

const CSV: &str = "# model=/models/m n_layer=3 n_expert=300
# layer=0 expert_bytes=70
turn,phase,step,layer,expert,weight,expert_bytes
0,0,0,0,3,0.6,0\n0,0,0,0,1,0.4,0\n0,0,1,0,3,0.6,0\n0,0,1,0,4,0.4,0
0,0,0,2,0,0.6,0\n0,0,0,2,7,0.4,90\n0,0,1,2,7,0.6,0\n0,0,1,2,2,0.4,0
0,1,2,0,4,0.6,0\n0,1,2,0,299,0.4,0\n0,1,2,2,7,0.6,0\n0,1,2,2,10,0.4,0
0,1,3,0,1,0.6,0\n0,1,3,0,4,0.4,0\n0,1,3,2,2,0.6,0\n0,1,3,2,7,0.4,0
";

type Routing = Vec<(Phase, Vec<Vec<u16>>)>;

fn read(bytes: impl AsRef<[u8]>) -> Trace {
    Trace::read(bytes.as_ref()).unwrap()
}

fn routing(trace: &Trace) -> Routing {
    trace.rows().map(|row| (row.phase, row.experts().map(<[_]>::to_vec).collect())).collect()
}

fn expected() -> Routing {
    let row = |phase, first: [u16; 2], last: [u16; 2]| (phase, vec![first.to_vec(), vec![], last.to_vec()]);
    vec![
        row(Phase::Prefill, [3, 1], [0, 7]),
        row(Phase::Prefill, [3, 4], [7, 2]),
        row(Phase::Decode, [4, 299], [7, 10]),
        row(Phase::Decode, [1, 4], [2, 7]),
    ]
}

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::none());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

fn mct(records: &[(u32, &[u32])]) -> Vec<u8> {
    let group = |layer, bytes: [u32; 2]| [&[9, 300, 1, layer][..], &[0; 10], &[2, bytes[0], 0, bytes[1], 0]].concat();
    let records = records.iter().flat_map(|&(layer, ids)| [&[layer, 2, ids.len() as u32], ids].concat());
    let words = [3, 2, 2].into_iter().chain(group(0, [30, 40])).chain(group(2, [45, 45])).chain(records);
    b"MCT1".iter().copied().chain(words.flat_map(u32::to_le_bytes)).collect()
}

#[test]
fn text_formats_read_alike_however_they_were_saved() {
    for text in [JSONL, CSV] {
        let utf16: Vec<u8> = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        let plain = [
            text.into(),
            format!("\u{feff}{}\r\n", text.replace('\n', "\r\n")),
            text.replace('\n', "\r"),
            text.replace('\n', "\n \n"),
            text.replace(',', ", "),
            text.trim_end().into(),
            format!("My run, 2026\n\n```\n{text}// the end\n```\n"),
            text.replace("phase", "Phase").replace("expert", "EXPERT").replace("version", "Version"),
        ];
        for bytes in plain.map(String::into_bytes).into_iter().chain([utf16, gzip(text)]) {
            let trace = read(&bytes);
            assert_eq!(
                (routing(&trace), trace.warnings()),
                (expected(), &[][..]),
                "{}",
                String::from_utf8_lossy(&bytes)
            );
            assert_eq!(
                (&trace.header().shape, &*trace.header().model),
                (&ModelShape::new(300, 2, vec![70, 0, 90]), "m")
            );
        }
    }
}

#[test]
fn a_table_may_come_from_a_spreadsheet() {
    let european = CSV.replace(',', ";").replace("0.", "0,");
    for text in [
        european,
        CSV.replace(',', "\t"),
        CSV.replace("turn,phase,step,layer,expert", "My run\n,,\n\"Turn\",PHASE,Step,Layer,Expert") + ",,,,\n",
    ] {
        let trace = read(&text);
        assert_eq!(routing(&trace), expected());
        assert_eq!(trace.row(2).weights().flatten().collect::<Vec<_>>(), [0.6, 0.4, 0.6, 0.4]);
    }
    let bare = read("layer,expert\n0,4\n0,299\n2,7\n2,10\n0,1\n0,4\n2,2\n2,7\n");
    assert_eq!((&routing(&bare)[..], bare.header().has_sizes(), bare.has_weights()), (&expected()[2..], false, false));
}

#[test]
fn unknown_fields_are_ignored_wherever_they_stand() {
    let text = JSONL.replace(r#"{"request""#, r#"{"a \"experts\\":{"experts":[1]},"weights":null,"request""#);
    let trace = read(text);
    assert_eq!((routing(&trace), trace.row(1).token), (expected(), Some(90_000)));
}

#[test]
fn mct1_tells_prefill_by_its_size_and_merges_a_small_batch() {
    let prompt = [3, 1].repeat(33);
    let trace =
        read(mct(&[(0, &prompt), (2, &prompt), (0, &[4, 299]), (2, &[7, 10]), (0, &[1, 4, 4, 5]), (2, &[2, 7, 7, 2])]));
    assert_eq!(trace.header().shape.expert_bytes, [70, 0, 90]);
    let rows = routing(&trace);
    assert_eq!((rows.len(), &rows[32]), (35, &(Phase::Prefill, vec![vec![3, 1], vec![], vec![3, 1]])));
    assert_eq!(rows[33..], [expected().remove(2), (Phase::Decode, vec![vec![1, 4, 5], vec![], vec![2, 7]])]);
}

#[test]
fn a_cut_off_end_is_a_warning() {
    let zipped = gzip(JSONL);
    let records = mct(&[(0, &[4, 299]), (2, &[7, 10]), (0, &[1, 4])]);
    for (bytes, steps) in [
        (&JSONL.as_bytes()[..JSONL.len() - 9], 1),
        (&zipped[..zipped.len() - 20], 1),
        (&CSV.as_bytes()[..CSV.len() - 9], 2),
        (&records[..records.len() - 3], 1),
    ] {
        let trace = read(bytes);
        assert!(trace.steps() == steps && trace.warnings()[0].contains("cut off"), "{:?}", trace.warnings());
    }
}

#[test]
fn damage_is_named_with_its_line() {
    for (bytes, cause) in [
        (JSONL.replace("299", "300"), "line 3: expert 300 of layer 0 is out of range"),
        (JSONL.replace("[4,299]", "[4,4]"), "line 3: layer 0 lists expert 4 twice"),
        (JSONL.replace("[4,299]", "[4,-1]"), "line 3: `experts`"),
        (JSONL.replace("[[[4,299],[],", "[[[4,299],"), "line 3: a token has 2 layers"),
        (JSONL.replace("[7,10]]]}", "[7,10"), "line 3: not valid JSON"),
        (JSONL.replace("\"version\":1", "\"version\":2"), "version 2"),
        (JSONL.replace("\"layers\":3", "\"layers\":4000000000"), "beyond the limits"),
        (JSONL.repeat(2), "line 5: a second header"),
        (JSONL.replace("decode", "prefill"), "no decode step"),
        (CSV.replace("299", "300"), "line 13: expert 300"),
        (CSV.replace("299", "x"), "line 13: expert is `x`"),
        ("a,b\n1,2\n".into(), "not a trace"),
        (String::new(), "empty"),
    ] {
        let message = Trace::read(bytes.as_bytes()).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn no_changed_byte_makes_a_reader_or_a_replay_panic() {
    let lru = Registry::builtin().resolve("lru").unwrap();
    for sample in [JSONL.into(), CSV.into(), mct(&[(0, &[4, 299]), (2, &[7, 10])])] {
        for (at, byte) in (0..sample.len()).flat_map(|at| b"09,\"\n\0\xff".map(|byte| (at, byte))) {
            let mut damaged = sample.clone();
            damaged[at] = byte;
            if let Ok(trace) = Trace::read(&damaged[..]) {
                let geometry = Geometry::new(&trace.header().shape, CacheSize::Slots(3));
                assert!(
                    replay::Replayer::new(&trace, Default::default()).run(&lru, geometry, |_| ()).unwrap().steps > 0
                );
            }
        }
    }
}

#[test]
fn what_is_written_is_read_back() {
    struct Rows<'a>(&'a Routing);
    impl trace::Choices for Rows<'_> {
        fn experts(&self, token: usize, layer: usize) -> &[u16] {
            &self.0[token].1[layer]
        }
        fn weights(&self, token: usize, layer: usize) -> &[f32] {
            &[2.5, 0.012_36][..self.0[token].1[layer].len()]
        }
    }
    let mut header = read(JSONL).header().clone();
    (header.policy, header.allowance, header.on_miss) =
        (Some("lru".into()), Allowance::BytesPerToken(9), OnMiss::Split(0.25));
    header.shape.pools[0] = None;
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut writer = trace::Writer::new(file.reopen().unwrap(), &header).unwrap();
    writer.step(0, Phase::Prefill, 2, &[17, 90_000], &Rows(&expected())).unwrap();
    writer.control(&Control::Reset).unwrap();
    writer.step(1, Phase::Decode, 1, &[], &Rows(&expected().split_off(2))).unwrap();

    let trace = Trace::read(file).unwrap();
    assert_eq!(
        (trace.header(), &routing(&trace)[..], trace.controls()),
        (&header, &expected()[..3], &[(2, Control::Reset)][..])
    );
    assert_eq!(
        trace.rows().map(|row| (row.request, row.token)).collect::<Vec<_>>(),
        [(0, Some(17)), (0, Some(90_000)), (1, None)]
    );
    assert_eq!(trace.row(0).weights().next().unwrap().collect::<Vec<_>>(), [2.5, 0.0124]);
}

#[test]
fn a_small_file_cannot_ask_for_gigabytes() {
    let sparse = (0..140_000).fold("layer,expert,step\n".to_owned(), |text, step| text + &format!("4095,0,{step}\n"));
    let mut batch = mct(&[(0, &[0, 1].repeat(140_000))]);
    batch[4..8].copy_from_slice(&4096u32.to_le_bytes());
    for bytes in [sparse.into_bytes(), batch] {
        let message = Trace::read(&bytes[..]).unwrap_err().to_string();
        assert!(message.contains("limit of 131072 tokens of 4096 layers"), "{message}");
    }
}
