//! Command lines, variables and presets, from their words to the options that the engine gets.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;

use clap::CommandFactory;
use hotseat_backend_api::DType;
use hotseat_runner::{LoadMode, Options};

use super::grammar::Grammar;
use super::llama_cpp::{self, Takes, Verdict};
use super::*;

fn attempt(line: &str, variables: &[(&str, &str)]) -> Result<(Invocation, Notices), clap::Error> {
    let arguments: Vec<OsString> = line.split(' ').map(OsString::from).collect();
    let environment = variables.iter().map(|(name, value)| (name.into(), value.into()));
    let mut notices = Notices::default();
    Ok((Invocation::parse(&arguments, environment, &mut notices)?, notices))
}

fn server(line: &str, variables: &[(&str, &str)]) -> (Box<serve::Args>, Notices) {
    let (Invocation::Once(command), notices) = attempt(&format!("serve {line}"), variables).unwrap() else {
        panic!("no sweep was asked for")
    };
    let Command::Serve(args) = *command else { panic!("the command is serve") };
    (args, notices)
}

fn options(args: &serve::Args) -> Options {
    args.engine.options(&crate::App::default()).unwrap()
}

fn refusal(line: &str) -> String {
    let error = attempt(line, &[]).err().unwrap_or_else(|| panic!("{line} was accepted"));
    assert_eq!(error.exit_code(), 2, "{line}");
    error.to_string()
}

/// For each point of a sweep, the values that vary.
fn sweep(line: &str) -> Vec<String> {
    let (Invocation::Sweep(points), _) = attempt(line, &[]).unwrap() else { panic!("{line} is a sweep") };
    let spelt = |(varied, _): &SweepPoint| {
        varied.iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join(" ")
    };
    points.iter().map(spelt).collect()
}

#[test]
fn every_option_that_llama_cpp_lists_is_known_and_takes_as_many_values() {
    let lines = include_str!("llama_cpp/listed.txt").lines().filter(|line| !line.starts_with('#'));
    let grammars = BTreeMap::from(["serve", "run", "bench"].map(|command| (command, Grammar::of(command).unwrap())));
    for line in lines {
        let words: Vec<&str> = line.split(' ').collect();
        let grammar = &grammars[words[0]];
        let mut names = BTreeSet::new();
        for &spelling in &words[2..] {
            let known = if spelling.starts_with('-') { grammar.find(spelling) } else { grammar.find_key(spelling) };
            let known = known.unwrap_or_else(|| panic!("{spelling} is unknown"));
            // A switch may be followed by `on` or `0`.
            let counts: &[&str] = match known.takes() {
                Takes::Switch => &["0", "1"],
                Takes::Value | Takes::WholeValue => &["1"],
                Takes::TwoValues => &["2"],
            };
            assert!(counts.contains(&words[1]), "{line}");
            names.insert(known.name().to_owned());
        }
        assert_eq!(names.len(), 1, "{line}");
    }
}

#[test]
fn a_spelling_means_one_thing_and_what_is_honoured_exists() {
    let grammars = ["run", "serve", "bench", "compare", "plan", "score"].map(|command| Grammar::of(command).unwrap());
    for grammar in &grammars {
        let mut seen = BTreeSet::new();
        for entry in llama_cpp::entries().filter(|entry| entry.applies_to(grammar.command())) {
            for spelling in entry.spellings.split_whitespace().chain(entry.negations.split_whitespace()) {
                assert!(seen.insert(spelling), "{spelling} is in the table twice");
                // One of our own letters must not be taken for another option of llama.cpp's.
                let own = spelling[1..].parse().ok().and_then(|letter| grammar.own_letter(letter));
                assert!(own.is_none_or(|own| own.get_long() == Some(entry.name())), "{spelling} has two meanings");
            }
        }
    }
    for entry in llama_cpp::entries() {
        let Verdict::Honoured(settings) = entry.judge("on".as_ref()) else { continue };
        for setting in settings {
            let exists = grammars.iter().any(|grammar| grammar.own_option(&setting.name).is_some());
            assert!(exists, "--{} is honoured by no command", setting.name);
        }
    }
}

#[test]
fn numa_is_honoured_from_the_line_and_from_the_environment() {
    use hotseat_backend_api::Numa;
    let numa = |line, environment| options(&server(line, environment).0).numa;
    assert_eq!(numa("-m a.gguf", &[]), None);
    assert_eq!(numa("-m a.gguf --numa distribute", &[]), Some(Numa::Distribute));
    assert_eq!(numa("-m a.gguf --numa=", &[]), Some(Numa::Distribute));
    assert_eq!(numa("-m a.gguf --numa numactl", &[]), Some(Numa::Numactl));
    assert_eq!(numa("-m a.gguf", &[("LLAMA_ARG_NUMA", "isolate")]), Some(Numa::Isolate));
}

#[test]
fn a_pasted_line_works_and_the_last_repeat_wins() {
    let line = "-hf a/b -ngl 3 --gpu_layers all -ncmoe 2 -cmoe -ub 64 -b 32 -n -1 -a -ngl --no-mmap -t4 -ctk q5_1";
    let (args, notices) = server(&format!("{line} -fa on --prio 2 -fmoe --control-vector-layer-range 1 2"), &[]);
    let options = options(&args);
    assert_eq!(options.gpu_layers, Some(usize::MAX));
    assert_eq!(options.cpu_expert_layers, Some(usize::MAX));
    assert_eq!(options.micro_batch, Some(32));
    assert_eq!(options.threads, Some(4));
    assert_eq!(options.load_mode, LoadMode::Copied);
    assert_eq!(options.key_type, DType::Q8_0);
    let without_effect = ["-ctk q5_1 (as q8_0)", "-fa", "--prio", "-fmoe", "--control-vector-layer-range"];
    assert_eq!(notices.without_effect, without_effect);
    assert!(notices.warnings.is_empty());
}

#[test]
fn windows_are_rings_unless_swa_full_is_given_and_only_q4_0_is_held_in_four_bits() {
    let swa_full = |line, variables| options(&server(line, variables).0).swa_full;
    assert!(!swa_full("-m a.gguf", &[]));
    assert!(swa_full("-m a.gguf --swa-full", &[]));
    assert!(swa_full("-m a.gguf", &[("LLAMA_ARG_SWA_FULL", "1")]));
    assert!(!swa_full("-m a.gguf --swa-full off", &[("LLAMA_ARG_SWA_FULL", "1")]));
    let preset = options(&first_preset("[a]\nm = a.gguf\nswa-full = true\ncache-type-v = q4_0", "-t 1"));
    assert!(preset.swa_full && preset.value_type == DType::Q4_0);

    let (args, notices) = server("-m a.gguf -ctv iq4_nl --swa-full", &[("LLAMA_ARG_CACHE_TYPE_K", "q4_0")]);
    assert_eq!(options(&args).key_type, DType::Q4_0);
    assert_eq!(options(&args).value_type, DType::Q8_0);
    assert_eq!(notices.without_effect, ["-ctv iq4_nl (as q8_0)"]);
}

#[test]
fn what_would_change_the_result_is_refused_by_name_unless_its_value_is_neutral() {
    for (option, harmful, neutral) in [
        ("--dry-multiplier", "0.8", "0.0"),
        ("--typical", "0.9", "1"),
        ("--adaptive-target", "0", "-0.01"),
        ("--reasoning-budget", "512", "-1"),
        ("-ser", "6,1", "-1,0"),
        ("--samplers", "temperature;top_k", "dry;top_k;temperature;xtc"),
        ("--chat-template", "llama3", "chatml"),
        ("--embeddings", "1", "0"),
        ("--lora", "a.gguf", ""),
    ] {
        assert!(refusal(&format!("serve {option} {harmful}")).contains(&format!("`{option}` is not supported: ")));
        server(&format!("{option} {neutral}"), &[]);
    }
}

#[test]
fn a_slip_gets_a_suggestion() {
    for (line, meant) in [
        ("serve --ctx-sise 8", "--ctx-size"),
        ("serve --ctx 8", "--ctx-size"),
        ("serve --cache-polcy lru", "--cache-policy"),
        ("serve -nlg 99", "-ngl"),
        ("serve -mlock", "--mlock"),
        ("run --ngl 99", "-ngl"),
        ("run -hfff a", "-hff"),
    ] {
        assert!(refusal(line).contains(&format!("did you mean '{meant}'?")), "{line}: {}", refusal(line));
    }
    assert!(refusal("serve --zzzzzz").contains("hotseat help serve"));
    assert!(refusal("serve --prio").contains("a value is required for '--prio'"));
    assert!(refusal("-hf a/b").contains("name a command"));
}

#[test]
fn a_flag_beats_a_variable_and_no_variable_stops_the_program() {
    let variables = [
        ("LLAMA_ARG_CTX_SIZE", "64"),
        ("LLAMA_ARG_THREADS", "3"),
        ("LLAMA_ARG_UBATCH", "16"),
        ("LLAMA_ARG_NO_MMAP", "1"),
        ("LLAMA_ARG_CPU_MOE", "false"),
        ("LLAMA_ARG_OVERRIDE_TENSOR", "a=CPU"),
        ("LLAMA_ARG_MAIN_GPU", ""),
        ("LLAMA_ARG_NO_ENDPOINT_SLOTS", "1"),
        ("LLAMA_ARG_N_GPU_LAYERS", "many"),
        ("LLAMA_ARG_TYPICAL", "0.5"),
        ("LLAMA_ARG_WHATEVER", "1"),
        ("HOME", "/"),
    ];
    let (args, notices) = server("-t 5 -ot b=CPU", &variables);
    let options = options(&args);
    assert_eq!([options.context, options.threads, options.micro_batch], [Some(64), Some(5), Some(16)]);
    assert_eq!([options.gpu_layers, options.cpu_expert_layers], [None, None]);
    assert_eq!(options.load_mode, LoadMode::Copied);
    assert_eq!(options.tensor_overrides, [("b".to_owned(), "CPU".to_owned())]);
    assert_eq!(notices.without_effect, ["LLAMA_ARG_NO_ENDPOINT_SLOTS"]);
    let named: Vec<&str> = notices.warnings.iter().filter_map(|warning| warning.split(' ').next()).collect();
    assert_eq!(named, ["LLAMA_ARG_N_GPU_LAYERS", "LLAMA_ARG_TYPICAL", "LLAMA_ARG_WHATEVER"]);
    assert_eq!(self::options(&server("--load-mode mmap", &variables).0).load_mode, LoadMode::Mapped);
}

#[test]
fn lists_ranges_and_repeats_multiply_in_bench() {
    let expected = ["threads=7 ubatch_size=8", "threads=7 ubatch_size=16", "threads=1 ubatch_size=8"];
    assert_eq!(sweep("bench -t 7 -p 1,2 --threads 1 --ubatch-size=8-16*2 -ngl -1 -r 1 -r 2")[..3], expected);
    assert_eq!(sweep("bench -mmp 0,1 -ser -1,0 -pg 8,4 -fa 1 -p 8 -p 16"), ["mmap=0", "mmap=1"]);
    assert_eq!(sweep("bench -hf a/b-1,c/d-2"), ["model=a/b-1", "model=c/d-2"]);
    let list = ["1"; 200].join(",");
    assert!(refusal(&format!("bench -t {list} -c {list} -b {list}")).contains("more than 10000 combinations"));
}

#[test]
fn lengths_and_depths_count_towards_the_combinations() {
    assert_eq!(sweep("bench -p 1-50 -n 0 -d 1-100 -t 1,2").len(), 2);
    for lists in [
        "-p 1-50 -n 1 -d 1-100 -t 1,2",
        "-p 1-10000 -d 1-10000",
        "-n 1-10000 -c 1-10000",
        "-p 1-6000 -n 1-6000",
        "-p 0 -n 0 -pg 1,1 -pg 2,2 -d 0-5000",
    ] {
        assert!(refusal(&format!("bench {lists}")).contains("more than 10000 combinations"), "{lists}");
    }
}

#[test]
fn escapes_are_those_of_llama_cpp() {
    assert_eq!(unescaped(r#"a\n\t\"\\n\xc3\xa9\q\x4\"#), "a\n\t\"\\né\\q\\x4\\");
}

#[test]
fn every_command_has_examples_that_parse() {
    let grammar = Cli::command();
    for command in grammar.get_subcommands().chain([&grammar]) {
        for example in command.get_after_help().unwrap().to_string().lines().skip(1) {
            let line = example.trim().split(['"', '>']).next().unwrap().trim().trim_end_matches(" -p");
            attempt(line.trim_start_matches("hotseat "), &[]).unwrap();
        }
    }
}

#[test]
fn a_named_model_is_served_alone_and_never_takes_the_place_of_a_folders_file() {
    let (args, _) = server("-m mine.gguf", &[("LLAMA_ARG_MODELS_DIR", "models")]);
    assert!(!args.offers_several());
    let files = BTreeMap::from([("a".to_owned(), "models/a.gguf".into())]);
    let offered = presets("[b]", &files, &args.inherited, &mut Notices::default()).unwrap();
    let path = |preset: Preset| preset.args.unwrap().engine.model.path().display().to_string();
    assert_eq!(offered.into_iter().map(path).collect::<Vec<_>>(), ["mine.gguf", "models/a.gguf"]);
}

#[test]
fn the_later_source_decides_on_thinking_however_each_spells_it() {
    let thinks = |line, variable| server(line, &[variable]).0.chat.variables().get("enable_thinking").cloned();
    assert_eq!(thinks("--reasoning-budget -1", ("LLAMA_ARG_THINK_BUDGET", "0")), None);
    assert_eq!(thinks("--reasoning on", ("LLAMA_ARG_THINK_BUDGET", "0")), Some(true.into()));
    assert_eq!(thinks("--reasoning-effort none", ("LLAMA_ARG_REASONING", "on")), Some(false.into()));
    let variable_off = ("LLAMA_ARG_CHAT_TEMPLATE_KWARGS", r#"{"enable_thinking": false}"#);
    assert_eq!(thinks(r#"--chat-template-kwargs {"x":1}"#, variable_off), None);
    let on = r#"--chat-template-kwargs {"enable_thinking":true}"#;
    assert_eq!(thinks(on, ("LLAMA_ARG_REASONING", "off")), Some(true.into()));
    let variable_on = ("LLAMA_ARG_CHAT_TEMPLATE_KWARGS", r#"{"enable_thinking": true}"#);
    assert_eq!(thinks("-rea off", variable_on), Some(false.into()));
}

const PRESETS: &str = "\
version = 1
[*]
c = 512
cpu-moe = true
flash-attn = true
fit = 512
[a/b:Q8_0]
LLAMA_ARG_N_GPU_LAYERS = 3
lora = style.gguf
port = 1
colour-scheme = dark

[two]
model = my é.gguf
alias = coder, writer
cpu-moe = false
mmap = off
ctx-size = 64
t = 9
load-on-startup = true
";

/// A line for each model, under `-t 2` and a variable for `-c` and for `-ub`.
fn read_presets(text: &str, notices: &mut Notices) -> Vec<String> {
    let (args, _) = server("-t 2", &[("LLAMA_ARG_CTX_SIZE", "7"), ("LLAMA_ARG_UBATCH", "8")]);
    let describe = |preset: Preset| match preset.args {
        Ok(args) => {
            let own = options(&args);
            let numbers = [own.context, own.gpu_layers, own.threads, own.micro_batch].map(Option::unwrap_or_default);
            let model = args.engine.model.path().display();
            let cpu_moe = own.cpu_expert_layers.is_some();
            format!("{} {:?} {model} {numbers:?} {cpu_moe} {:?}", preset.name, preset.aliases, own.load_mode)
        }
        Err(cause) => format!("{}: {cause}", preset.name),
    };
    presets(text, &BTreeMap::new(), &args.inherited, notices).unwrap().into_iter().map(describe).collect()
}

#[test]
fn the_command_line_overrules_a_section_then_what_is_shared_then_a_variable() {
    let mut notices = Notices::default();
    let models = read_presets(PRESETS, &mut notices);
    let expected = [
        r#"two ["coder", "writer"] my é.gguf [64, 0, 2, 8] false Copied"#,
        "a/b:Q8_0 [] a/b:Q8_0 [512, 3, 2, 8] true Auto",
    ];
    assert_eq!(models, expected);
    assert_eq!(notices.without_effect, ["flash-attn", "fit (what is not placed by hand is always fitted)"]);
    let ignored: Vec<&str> = notices.warnings.iter().filter_map(|warning| warning.split(" is ").next()).collect();
    assert_eq!(ignored, ["line 9: `lora`", "line 10: `port`", "line 11: `colour-scheme`"]);

    let typed = PRESETS.replace("my é.gguf", "\"my é.gguf\" ; the good one").replace("ctx-size", " --CTX_SIZE\t");
    assert_eq!(read_presets(&format!("My models\n# a remark\n{typed}"), &mut notices), expected);
}

#[test]
fn a_mistake_spoils_only_its_section_and_is_named() {
    for (section, cause) in [
        ("[a]\nc = many", "a: invalid value 'many'"),
        ("[a]\nmlock = perhaps", "a: line 2: invalid value 'perhaps'"),
        ("[a]\nmlock", "a: line 2: it is neither"),
        ("[a\nc = 1", "a: line 1: a section starts with [NAME]"),
    ] {
        let models = read_presets(&format!("{section}\n[b]"), &mut Notices::default());
        assert!(models[0].starts_with(cause), "{models:?}");
        assert_eq!(models[1], "b [] b [7, 0, 2, 8] false Auto");
    }
    let none = presets("c = 1", &BTreeMap::new(), &Inherited::default(), &mut Notices::default());
    assert!(none.is_err_and(|error| error.to_string().contains("no model")));
}

/// The model's name, and then the file to take from its repository, if one is named.
fn model_and_file(args: &serve::Args) -> String {
    let model = &args.engine.model;
    let file = model.hub_options().file.unwrap_or_default();
    format!("{} {file}", model.path().display()).trim_end().into()
}

/// The options of a presets file's first model, under this command line.
fn first_preset(text: &str, line: &str) -> Box<serve::Args> {
    let (args, _) = server(line, &[]);
    presets(text, &BTreeMap::new(), &args.inherited, &mut Notices::default()).unwrap().remove(0).args.unwrap()
}

#[test]
fn an_absent_file_after_a_repository_is_that_repositorys() {
    let url = "https://huggingface.co/o/r/resolve/main/f.gguf";
    assert_eq!(model_and_file(&server("--hf-repo o/r --model f.gguf", &[]).0), "o/r f.gguf");
    for line in ["-hf o/r -hff f.gguf -m out/f.gguf", &format!("-mu {url} -m out/f.gguf")] {
        let (args, notices) = server(line, &[]);
        assert_eq!(model_and_file(&args), "o/r f.gguf", "{line}");
        assert_eq!(notices.without_effect, ["-m out/f.gguf (downloads go to the hub's cache)"]);
    }
    let variables = [("LLAMA_ARG_HF_REPO", "o/r"), ("LLAMA_ARG_MODEL", "f.gguf")];
    assert_eq!(model_and_file(&server("-t 1", &variables).0), "o/r f.gguf");
    assert_eq!(model_and_file(&first_preset("[a]\nhf = o/r\nmodel = f.gguf", "-t 1")), "o/r f.gguf");
    assert_eq!(model_and_file(&first_preset("[name.gguf]\nhf = o/r", "-t 1")), "o/r");
}

#[test]
fn of_any_other_two_models_the_last_wins() {
    let present = "tests/released/model/vocabulary-Q4_K_M.gguf";
    assert_eq!(model_and_file(&server(&format!("-hf o/r -m {present}"), &[]).0), present);
    assert_eq!(model_and_file(&server(&format!("-m {present} -hf o/r"), &[]).0), "o/r");
    assert_eq!(model_and_file(&server("-m o/r -m f.gguf", &[]).0), "f.gguf");
    assert_eq!(model_and_file(&server("-hf o/r -m f.gguf -m p/s", &[]).0), "p/s");
    let (args, notices) = server("-m gone.gguf -hf o/r", &[]);
    assert_eq!(model_and_file(&args), "o/r");
    assert!(notices.warnings[0].contains("-m gone.gguf is ignored"), "{:?}", notices.warnings);
    assert_eq!(sweep("bench -hf o/r -m f.gguf"), ["model=o/r", "model=f.gguf"]);
}

#[test]
fn a_variables_file_goes_with_the_repository_that_it_can_belong_to() {
    let file = ("LLAMA_ARG_HF_FILE", "f.gguf");
    assert_eq!(model_and_file(&server("-hf o/r", &[file]).0), "o/r f.gguf");
    assert_eq!(model_and_file(&server("-hf o/r", &[file, ("LLAMA_ARG_HF_REPO", "p/s")]).0), "o/r");
    assert_eq!(model_and_file(&server("-m mine.gguf", &[file]).0), "mine.gguf");
    assert_eq!(model_and_file(&server("-hf o/r:Q8_0", &[file]).0), "o/r:Q8_0");
    let (args, _) = server("-t 1", &[file]);
    let mut offered = presets("[a]\nhf = o/r", &BTreeMap::new(), &args.inherited, &mut Notices::default()).unwrap();
    assert_eq!(model_and_file(&offered.remove(0).args.unwrap()), "o/r");
}

#[test]
fn the_stronger_sources_placement_rules_are_tried_first() {
    let args = first_preset("[*]\not = shared=CPU\n[a]\not = own1=CPU\not = own2=CPU", "-ot typed=CPU");
    let patterns: Vec<String> = options(&args).tensor_overrides.into_iter().map(|(pattern, _)| pattern).collect();
    assert_eq!(patterns, ["typed", "own1", "own2", "shared"]);
}

#[test]
fn a_remark_needs_no_space_before_it_unless_it_could_be_part_of_the_value() {
    let text = "[a]\n[b]#big\nc = 64;enough\ncpu-moe = true#always\nload-on-startup = 1;first\nmodel = take#2;x.gguf";
    let models = read_presets(text, &mut Notices::default());
    assert_eq!(models[0], "b [] take#2;x.gguf [64, 0, 2, 8] true Auto");
    let args = first_preset("[a]\not = x=CPU;y=CPU;both;really", "-t 1");
    assert_eq!(options(&args).tensor_overrides.len(), 2);
}

#[test]
fn a_remark_may_follow_a_no_break_space_as_pasted_from_a_web_page() {
    let typed = "[a]\n[b] # big\nc = 64 ; enough\ncpu-moe = true # always\nload-on-startup = 1 ; first\nmodel = x.gguf";
    let pasted = typed.replace(' ', "\u{a0}");
    let models = read_presets(&pasted, &mut Notices::default());
    assert_eq!(models[0], "b [] x.gguf [64, 0, 2, 8] true Auto");
}
