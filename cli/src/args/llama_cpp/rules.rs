//! The options whose fate depends on their value, or that Hotseat spells another way.

use super::{OFF, ON, Verdict};
use crate::args::sampling::Stage;
use crate::args::settings::Setting;

fn honoured(name: &str, value: &str) -> Verdict {
    Verdict::Honoured(vec![Setting::text(name, value)])
}

/// Asks for what Hotseat does anyway.
pub(super) fn always_on(_: &str) -> Verdict {
    Verdict::Honoured(Vec::new())
}

pub(super) fn repository(name: &str) -> Verdict {
    Verdict::Honoured(vec![Setting::repository(name)])
}

pub(super) fn model_url(url: &str) -> Verdict {
    let without_query = url.split('?').next().unwrap_or(url);
    let on_hub = without_query.strip_prefix("https://huggingface.co/");
    match on_hub.and_then(|path| path.split_once("/resolve/main/")) {
        Some((repository, file)) => {
            Verdict::Honoured(vec![Setting::repository(repository), Setting::text("hf-file", file)])
        }
        None => Verdict::Refused("download the file and name it with -m, or give -hf OWNER/REPO -hff FILE"),
    }
}

pub(super) fn split_mode(mode: &str) -> Verdict {
    match mode {
        // The last two are ik_llama.cpp's.
        "row" | "tensor" | "graph" | "attn" => {
            Verdict::StandIn { settings: vec![Setting::text("split-mode", "layer")], what: "layer" }
        }
        _ => honoured("split-mode", mode),
    }
}

/// -1 leaves the number to the program, and a replay then takes the trace as it is.
pub(super) fn replayed_batch(requests: &str) -> Verdict {
    if requests.trim() == "-1" { Verdict::Honoured(Vec::new()) } else { honoured("batch", requests) }
}

/// llama.cpp counts the misses that the CPU computes, and Hotseat those that are uploaded.
pub(super) fn cpu_share(share: &str) -> Verdict {
    match share.parse::<f64>() {
        Ok(0.0) => honoured("on-miss", "upload"),
        Ok(1.0) => honoured("on-miss", "cpu"),
        Ok(share) if (0.0..1.0).contains(&share) => honoured("on-miss", &format!("split:{:.4}", 1.0 - share)),
        _ => Verdict::Invalid("give a share from 0 to 1"),
    }
}

/// It also overrules an earlier `--no-mmap`, which is another spelling of one of its modes.
pub(super) fn load_mode(mode: &str) -> Verdict {
    Verdict::Honoured(vec![Setting::flag("no-mmap", false), Setting::text("load-mode", mode)])
}

/// `--mmap` only restated llama.cpp's default, and mapped weights decode at a fraction of the speed here.
pub(super) fn no_mmap(state: &str) -> Verdict {
    let settings = vec![Setting::flag("no-mmap", state == ON)];
    if state == ON {
        Verdict::Honoured(settings)
    } else {
        Verdict::StandIn { settings, what: "--load-mode auto, which leaves in the file only what does not fit in RAM" }
    }
}

pub(super) fn key_type(name: &str) -> Verdict {
    kv_type("cache-type-k", name)
}

pub(super) fn value_type(name: &str) -> Verdict {
    kv_type("cache-type-v", name)
}

fn kv_type(option: &str, name: &str) -> Verdict {
    let more_exact = match name.to_ascii_lowercase().as_str() {
        "bf16" => "f16",
        // The last two are ik_llama.cpp's.
        "q4_1" | "iq4_nl" | "q5_0" | "q5_1" | "f8_e4m3" | "q6_0" | "q8_kv" => "q8_0",
        _ => return honoured(option, name),
    };
    Verdict::StandIn { settings: vec![Setting::text(option, more_exact)], what: more_exact }
}

pub(super) fn samplers(list: &str) -> Verdict {
    /// Each does nothing until an option turns it on, and that option is refused.
    const IDLE: [&str; 10] =
        ["dry", "top_n_sigma", "typ_p", "typ", "typical", "typical_p", "tfs_z", "xtc", "adaptive_p", "infill"];
    let mut stages = Vec::new();
    for name in list.split([';', ',']).map(str::trim).filter(|name| !name.is_empty()) {
        match name.replace('-', "_").as_str() {
            "penalties" => stages.push(Stage::Penalties),
            "top_k" => stages.push(Stage::TopK),
            "top_p" | "nucleus" => stages.push(Stage::TopP),
            "min_p" => stages.push(Stage::MinP),
            "temperature" | "temp" => stages.push(Stage::Temperature),
            name if IDLE.contains(&name) => {}
            _ => return Verdict::Refused("name only llama.cpp's samplers, as in top_k;top_p;min_p;temperature"),
        }
    }
    in_order(&stages)
}

pub(super) fn sampler_letters(letters: &str) -> Verdict {
    let mut stages = Vec::new();
    for letter in letters.chars() {
        match letter {
            'e' => stages.push(Stage::Penalties),
            'k' => stages.push(Stage::TopK),
            'p' => stages.push(Stage::TopP),
            'm' => stages.push(Stage::MinP),
            't' => stages.push(Stage::Temperature),
            'd' | 's' | 'y' | 'f' | 'x' | 'a' | 'i' => {}
            _ => return Verdict::Refused("give only the letters of llama.cpp's samplers, as in kpmt"),
        }
    }
    in_order(&stages)
}

fn in_order(stages: &[Stage]) -> Verdict {
    if !stages.is_sorted_by(|earlier, later| earlier < later) {
        return Verdict::Refused("keep the order penalties;top_k;top_p;min_p;temperature");
    }
    if stages.is_empty() {
        return Verdict::Refused("name at least one of penalties, top_k, top_p, min_p and temperature");
    }
    let names: Vec<String> = stages.iter().map(|stage| stage.name()).collect();
    honoured("samplers", &names.join(";"))
}

pub(super) fn jinja(state: &str) -> Verdict {
    if state == OFF { Verdict::StandIn { settings: Vec::new(), what: "--jinja" } } else { always_on(state) }
}

pub(super) fn chat_template(template: &str) -> Verdict {
    const CHATML: &str = "{% for message in messages %}\
        {{ '<|im_start|>' ~ message.role ~ '\\n' ~ message.content ~ '<|im_end|>\\n' }}{% endfor %}\
        {% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}";
    match template {
        "" => Verdict::NoEffect,
        "chatml" => honoured("chat-template", CHATML),
        _ if template.contains("{{") || template.contains("{%") => honoured("chat-template", template),
        _ => Verdict::Refused("leave it out for the model's own template, or give --chat-template-file FILE"),
    }
}

pub(super) fn reasoning(state: &str) -> Verdict {
    honoured("reasoning", state)
}

pub(super) fn reasoning_budget(tokens: &str) -> Verdict {
    match tokens.trim().parse::<i64>() {
        Ok(budget @ (-1 | 0)) => honoured("reasoning-budget", &budget.to_string()),
        Ok(1..) => Verdict::Refused("a thought cannot be cut short; use --reasoning-effort, or --reasoning off"),
        _ => Verdict::Invalid("give -1, 0 or a number of tokens"),
    }
}

pub(super) fn reasoning_format(format: &str) -> Verdict {
    if format == "deepseek-legacy" {
        return Verdict::Refused(
            "give deepseek for thoughts in `reasoning_content`, or none for thoughts in `content`",
        );
    }
    honoured("reasoning-format", format)
}

pub(super) fn reasoning_preserve(state: &str) -> Verdict {
    honoured("reasoning-preserve", state)
}

pub(super) fn host(address: &str) -> Verdict {
    if address.contains(',') || address.ends_with(".sock") {
        return Verdict::Refused("Hotseat listens on one IP address or host name; give one");
    }
    honoured("host", address)
}

pub(super) fn cors_origins(list: &str) -> Verdict {
    // To llama-server `localhost` means its own origin, which is always allowed.
    let origins = list.split(',').map(str::trim).filter(|origin| !["", "localhost"].contains(origin));
    Verdict::Honoured(origins.map(|origin| Setting::text("cors-origin", origin)).collect())
}

pub(super) fn escape(state: &str) -> Verdict {
    Verdict::Honoured(vec![Setting::flag("escape", state == ON), Setting::flag("no-escape", state == OFF)])
}

/// A line with `-no-cnv` spells its template out, and counts on llama-cli's default of reading `\n`.
pub(super) fn conversation(state: &str) -> Verdict {
    let mut settings = vec![Setting::flag("interactive", state == ON), Setting::flag("raw", state == OFF)];
    if state == OFF {
        settings.push(Setting::flag("escape", true));
    }
    Verdict::Honoured(settings)
}

/// ik_llama.cpp has names of its own, each of which may have settings after it, as in `mtp:n_max=1,p_min=0.5`.
pub(super) fn spec_type(value: &str) -> Verdict {
    let value = value.to_lowercase();
    let (names, own_settings) = value.split_once(':').unwrap_or((&value, ""));
    let mut types = Vec::new();
    let mut stands_in = false;
    for name in names.replace('_', "-").split([',', '/']).map(str::trim) {
        let is_unsupported = ["eagle3", "dflash", "dspark"].contains(&name.trim_start_matches("draft-"));
        stands_in |= is_unsupported;
        types.push(match name {
            "" => return Verdict::NoEffect,
            "auto" => "auto",
            "none" => "none",
            "mtp" | "draft-mtp" => "draft-mtp",
            "draft" | "draft-simple" => "draft-simple",
            "ngram" | "suffix" => "ngram",
            _ if is_unsupported || name.starts_with("ngram-") => "ngram",
            _ => return Verdict::Refused("give auto, none, or a comma list of draft-mtp, draft-simple and ngram"),
        });
    }
    let mut settings = vec![Setting::text("spec-type", types.join(","))];
    for setting in own_settings.split(',').filter(|setting| !setting.is_empty()) {
        match setting.split_once('=') {
            Some(("n_max", most)) => settings.push(Setting::text("spec-draft-n-max", most)),
            Some(("p_min", least)) => settings.push(Setting::text("spec-draft-p-min", least)),
            _ => stands_in = true,
        }
    }
    if stands_in {
        Verdict::StandIn { settings, what: "Hotseat's own drafts: look-up, a prediction head or a draft model" }
    } else {
        Verdict::Honoured(settings)
    }
}

pub(super) fn multi_token_prediction(state: &str) -> Verdict {
    honoured("spec-type", if state == OFF { "none" } else { "draft-mtp" })
}

/// A draft model is on one device, so only the values that keep all of it off the GPU mean something.
pub(super) fn draft_placement(value: &str) -> Verdict {
    if ["0", "none", "cpu"].contains(&&*value.trim().to_lowercase()) {
        Verdict::Honoured(vec![Setting::flag("spec-draft-cpu", true)])
    } else {
        Verdict::StandIn { settings: vec![Setting::flag("spec-draft-cpu", false)], what: "the device of the output" }
    }
}

/// The value is `EXPERTS,THRESHOLD`, and ik_llama.cpp drops experts only if both are positive.
pub(super) fn expert_reduction(pair: &str) -> Verdict {
    if pair.split(',').any(|part| part.trim().parse().is_ok_and(|number: f64| number <= 0.0)) {
        Verdict::NoEffect
    } else {
        Verdict::Refused("Hotseat computes every expert that the router chooses; leave it out")
    }
}

pub(super) fn usage(_: &str) -> Verdict {
    Verdict::Instead(&["--help"])
}

pub(super) fn version(_: &str) -> Verdict {
    Verdict::Instead(&["--version"])
}

pub(super) fn list_devices(_: &str) -> Verdict {
    Verdict::Instead(&["devices"])
}

pub(super) fn completion_bash(_: &str) -> Verdict {
    Verdict::Instead(&["completions", "bash"])
}
