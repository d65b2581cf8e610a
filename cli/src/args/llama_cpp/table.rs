//! The options of llama-server, llama-cli, llama-bench and llama-perplexity, the spellings that they once had, and
//! ik_llama.cpp's.
//!
//! The names are from `common/arg.cpp` and `tools/llama-bench/llama-bench.cpp` in llama.cpp, and from
//! `common/common.cpp` and `examples/llama-bench/llama-bench.cpp` in ik_llama.cpp. An entry that says nothing more has
//! no effect here. After a change, `HOTSEAT_WRITE_MANUAL=1 cargo test -p hotseat --lib manual` rewrites the manual's page.

use super::Neutral::{AtLeast, AtMost, Negative, OneOf};
use super::Takes::{TwoValues, WholeValue};
use super::{Entry, Topic, rules, switch, value};

pub(super) const TOPICS: &[Topic] = &[
    Topic { title: "Model", entries: MODEL },
    Topic { title: "Placement and memory", entries: PLACEMENT },
    Topic { title: "Context", entries: CONTEXT },
    Topic { title: "Threads", entries: THREADS },
    Topic { title: "Sampling", entries: SAMPLING },
    Topic { title: "Templates and thinking", entries: TEMPLATES },
    Topic { title: "llama-server", entries: SERVER },
    Topic { title: "llama-cli", entries: TERMINAL },
    Topic { title: "llama-bench", entries: BENCH },
    Topic { title: "llama-perplexity", entries: PERPLEXITY },
    Topic { title: "Drafts", entries: DRAFTS },
    Topic { title: "Images, sound and embeddings", entries: MEDIA },
    Topic { title: "Help and logs", entries: LOGS },
    Topic { title: "ik_llama.cpp", entries: IK },
];

/// Every command with a model but `bench`, which has its own `-n`, `-p` and `-r`.
const NOT_BENCH: &str = "run serve compare plan score tokenize template";
/// Where there is a prompt on the command line, or where one does no harm.
const PROMPTED: &str = "run plan";

const MERGE_ADAPTER: &str = "merge the adapter into the model with llama-export-lora";
const NO_VECTORS: &str = "Hotseat has no control vectors; leave it out";
const NAME_THE_MODEL: &str = "name the model with -hf OWNER/REPO";
const OTHER_SAMPLER: &str = "Hotseat samples with penalties, top-k, top-p, min-p and temperature; leave it out";
const NO_TLS: &str = "Hotseat has no TLS; put a proxy in front of it";
const TEXT_ONLY: &str = "Hotseat only generates text, from text; leave it out";
const PUT_IN_PROMPT: &str = "put that text in the prompt, or in a template for --chat-template-file";

const MODEL: &[Entry] = &[
    value("-m --model").honoured(),
    value("-hf -hfr --hf-repo").known_as("model").by_value(
        rules::repository,
        "As `-m`. After it, an `-m FILE.gguf` that is not on this machine names the repository's file.",
    ),
    value("-hff --hf-file").honoured(),
    value("-hft --hf-token").honoured(),
    switch("--offline").honoured(),
    value("-mu --model-url").by_value(
        rules::model_url,
        "A file on the hub's main branch, which goes into its cache and not to `-m`. Any other address is refused.",
    ),
    value("-dr --docker-repo").refused(NAME_THE_MODEL),
    value("--ple --shard").refused("put all of a model's shards in one folder, and name any with -m"),
    value("--override-kv -okv").refused("set the key in the file, with llama.cpp's gguf-set-metadata"),
    value("--lora").refused(MERGE_ADAPTER),
    value("--lora-scaled").refused(MERGE_ADAPTER),
    value("--lora-base"),
    switch("--lora-init-without-apply"),
    value("--control-vector").refused(NO_VECTORS),
    value("--control-vector-scaled").refused(NO_VECTORS),
    value("--control-vector-layer-range").taking(TwoValues),
    switch("--check-tensors"),
    switch("--gpt-oss-20b-default").refused("give -hf ggml-org/gpt-oss-20b-GGUF"),
    switch("--gpt-oss-120b-default").refused("give -hf ggml-org/gpt-oss-120b-GGUF"),
    switch("--fim-qwen-1.5b-default --fim-qwen-3b-default --fim-qwen-7b-default").refused(NAME_THE_MODEL),
    switch("--fim-qwen-30b-default --fim-qwen-7b-spec --fim-qwen-14b-spec").refused(NAME_THE_MODEL),
    switch("--vision-gemma-4b-default --vision-gemma-12b-default").refused(TEXT_ONLY),
    switch("--embd-gemma-default --embd-bge-small-en-default").refused(TEXT_ONLY),
    switch("--embd-e5-small-en-default --embd-gte-small-default").refused(TEXT_ONLY),
];

const DIRECT_READS: &str = "--disk-reads says how experts that do not fit in RAM are read";
const FROM_DISK: &str = "experts that do not fit in RAM are read from disk, into the cache of --ram-cache-mib";

const PLACEMENT: &[Entry] = &[
    value("-dev --device").honoured().remark("`Vulkan0` and `MTL0` name wgpu's devices."),
    value("-ngl --n-gpu-layers --gpu-layers").honoured(),
    switch("-cmoe --cpu-moe").honoured(),
    value("-ncmoe --n-cpu-moe").honoured(),
    value("-ot --override-tensor").honoured().remark("A GPU that is not in use stands for that layer's GPU."),
    value("-ts --tensor-split").honoured(),
    value("-sm --split-mode").by_value(rules::split_mode, "`none` is honoured; every other split is by layers."),
    value("-mg --main-gpu").honoured().remark("It chooses the GPU under `-sm none`."),
    value("--moe-cache-mib").honoured(),
    value("--moe-cache-cpu-share").by_value(rules::cpu_share, "As `--on-miss split`, with the rest as its share."),
    switch("--no-op-offload -nopo").off("--op-offload").honoured(),
    value("--load-mode -lm").by_value(rules::load_mode, "Honoured. `dio` is `none`."),
    switch("--no-mmap").off("--mmap -mmp").by_value(rules::no_mmap, "`--mmap` is `--load-mode auto`."),
    switch("--mlock").honoured(),
    switch("-dio --direct-io").off("-ndio --no-direct-io").variable("DIO").remark(DIRECT_READS),
    value("-lzm --lazy-mode"),
    switch("-fit --fit").remark("what is not placed by hand is always fitted"),
    value("-fitt --fit-target").remark("--vram-mib bounds a GPU's memory"),
    value("-fitc --fit-ctx"),
    value("-ncffn --n-cpu-ffn"),
    switch("-kvo --kv-offload").off("-nkvo --no-kv-offload").remark("a layer's KV cache is on its device"),
    switch("--repack").off("-nr --no-repack"),
    switch("--no-host"),
    value("--rpc -rpc").refused("Hotseat uses this machine's devices only; leave it out"),
];

const KV_TYPES: &str = "`f32`, `f16`, `q8_0` and `q4_0`; `bf16` is held as `f16`, and the other types as `q8_0`.";

const CONTEXT: &[Entry] = &[
    value("-c --ctx-size").honoured(),
    value("-b --batch-size").variable("BATCH").honoured(),
    value("-ub --ubatch-size").variable("UBATCH").honoured(),
    value("-ctk --cache-type-k").by_value(rules::key_type, KV_TYPES),
    value("-ctv --cache-type-v").by_value(rules::value_type, KV_TYPES),
    switch("--no-warmup").off("--warmup").only("run serve bench plan score").honoured(),
    switch("-fa --flash-attn").off("-no-fa --no-flash-attn"),
    switch("--context-shift").off("--no-context-shift").remark("a full context ends the reply"),
    value("--keep"),
    switch("--swa-full").honoured(),
    switch("-kvu --kv-unified").off("-no-kvu --no-kv-unified").variable("KV_SPLIT"),
    value("--kv-unified-per-slot").remark("-c is the limit of each request"),
    value("-dt --defrag-thold"),
    value("-ctxcp --ctx-checkpoints --swa-checkpoints -ctx-ckpt"),
    value("-cms --checkpoint-min-step").variable("CHECKPOINT_MIN_SPACING_NT"),
    value("-cpent --checkpoint-every-n-tokens --checkpoint-every-nb").variable("CHECKPOINT_EVERY_NT"),
    value("--rope-scaling").variable("ROPE_SCALING_TYPE").honoured_unless_empty(),
    value("--rope-scale").honoured_unless_empty(),
    value("--rope-freq-base").honoured_unless_empty(),
    value("--rope-freq-scale").honoured_unless_empty(),
    value("--yarn-orig-ctx").honoured_unless_empty(),
    value("--yarn-ext-factor").honoured_unless_empty(),
    value("--yarn-attn-factor").honoured_unless_empty(),
    value("--yarn-beta-slow").honoured_unless_empty(),
    value("--yarn-beta-fast").honoured_unless_empty(),
    value("-gan --grp-attn-n").refused_unless(OneOf("1"), "Hotseat has no self-extend; use --rope-scaling yarn"),
    value("-gaw --grp-attn-w"),
];

const THREADS: &[Entry] = &[
    value("-t --threads").honoured(),
    value("-tb --threads-batch"),
    value("--threads-http"),
    value("-C --cpu-mask").remark("use taskset"),
    value("-Cr --cpu-range").taking(WholeValue).remark("use taskset"),
    value("-Cb --cpu-mask-batch"),
    value("-Crb --cpu-range-batch").taking(WholeValue),
    value("--cpu-strict"),
    value("--cpu-strict-batch"),
    value("--prio"),
    value("--prio-batch"),
    value("--poll"),
    value("--poll-batch"),
    value("--numa").honoured(),
];

const SAMPLER_ORDER: &str =
    "Samplers may be left out. Penalties, top-k, top-p, min-p and temperature must keep that order.";

const SAMPLING: &[Entry] = &[
    value("-n --n-predict --predict").only(NOT_BENCH).honoured(),
    value("-s --seed").honoured(),
    value("--temp --temperature").honoured(),
    value("--top-k").honoured(),
    value("--top-p").honoured(),
    value("--min-p").honoured(),
    value("--repeat-penalty").honoured(),
    value("--repeat-last-n").honoured(),
    value("--presence-penalty").honoured(),
    value("--frequency-penalty").honoured(),
    value("-l --logit-bias").honoured(),
    switch("--ignore-eos").honoured(),
    value("-r --reverse-prompt").only(NOT_BENCH).honoured(),
    value("--samplers").by_value(rules::samplers, SAMPLER_ORDER),
    value("--sampler-seq --sampling-seq").by_value(rules::sampler_letters, SAMPLER_ORDER),
    value("--top-n-sigma --top-nsigma").refused_unless(AtMost(0.0), OTHER_SAMPLER),
    value("--typical --typical-p").refused_unless(AtLeast(1.0), OTHER_SAMPLER),
    value("--tfs").refused_unless(AtLeast(1.0), OTHER_SAMPLER),
    value("--xtc-probability").refused_unless(AtMost(0.0), OTHER_SAMPLER),
    value("--xtc-threshold"),
    value("--dry-multiplier").refused_unless(OneOf("0"), OTHER_SAMPLER),
    value("--dry-base"),
    value("--dry-allowed-length"),
    value("--dry-penalty-last-n"),
    value("--dry-sequence-breaker"),
    value("--adaptive-target").refused_unless(Negative, OTHER_SAMPLER),
    value("--adaptive-decay"),
    value("--dynatemp-range").refused_unless(AtMost(0.0), OTHER_SAMPLER),
    value("--dynatemp-exp"),
    value("--mirostat").refused_unless(OneOf("0"), OTHER_SAMPLER),
    value("--mirostat-lr"),
    value("--mirostat-ent"),
    switch("--penalize-nl"),
    switch("--no-penalize-nl").refused("penalties apply to every token; leave it out"),
    value("--grammar").honoured_unless_empty(),
    value("--grammar-file").honoured_unless_empty(),
    value("-j --json-schema").honoured_unless_empty(),
    value("-jf --json-schema-file").honoured_unless_empty(),
    switch("-bs --backend-sampling"),
];

const TEMPLATES: &[Entry] = &[
    switch("--jinja").off("--no-jinja").by_value(rules::jinja, "Templates are always Jinja."),
    value("--chat-template").by_value(rules::chat_template, "Jinja source or `chatml`; other names are refused."),
    value("--chat-template-file").honoured(),
    value("--chat-template-kwargs").honoured().remark("If it is repeated, the last counts."),
    switch("-rea --reasoning").by_value(rules::reasoning, "Honoured."),
    value("--reasoning-effort").honoured(),
    value("--reasoning-budget")
        .variable("THINK_BUDGET")
        .by_value(rules::reasoning_budget, "0 is `--reasoning off` and -1 no limit; a limit is refused."),
    value("--reasoning-budget-message").variable("THINK_BUDGET_MESSAGE"),
    value("--reasoning-format")
        .variable("THINK")
        .by_value(rules::reasoning_format, "`auto`, `deepseek` and `none`; `deepseek-legacy` is refused."),
    switch("--reasoning-preserve")
        .off("--no-reasoning-preserve")
        .by_value(rules::reasoning_preserve, "Honoured. With neither, the template decides."),
    switch("--skip-chat-parsing")
        .off("--no-skip-chat-parsing")
        .refused("--reasoning-format none leaves thoughts in the content, and /completion parses nothing"),
    switch("--no-prefill-assistant").off("--prefill-assistant").honoured(),
    switch("-sp --special").honoured(),
];

const SERVER: &[Entry] = &[
    value("--host").by_value(rules::host, "One address; a list or a Unix socket is refused."),
    value("--port").honoured().remark("The default is 8080."),
    value("-a --alias").honoured(),
    value("--api-key").honoured().remark("If it is repeated, the last counts: give several keys as a comma list."),
    value("--api-key-file").honoured(),
    value("--api-prefix").honoured(),
    value("--cors-origins").by_value(rules::cors_origins, "As `--cors-origin`. By default no other origin may call."),
    value("-to --timeout").honoured().remark("The default is 30 seconds."),
    value("--models-preset").honoured(),
    value("--models-dir").honoured(),
    value("--models-max").honoured().remark("One model is loaded at a time."),
    switch("--no-webui --no-ui").off("--webui --ui").honoured(),
    switch("--metrics").variable("ENDPOINT_METRICS").by_value(rules::always_on, "`/metrics` is always served."),
    value("-np --parallel")
        .only("compare")
        .by_value(rules::replayed_batch, "In `compare` it is `--batch`, the requests that are replayed at once."),
    // A variable that is set for a server must not change a replay.
    value("").known_as("n-parallel").variable("N_PARALLEL").only("compare").remark("in `compare`, give --batch"),
    value("-np --parallel")
        .only("run serve bench plan score tokenize template")
        .variable("N_PARALLEL")
        .honoured()
        .remark("`-c` stays the limit of each."),
    switch("-cb --cont-batching").off("-nocb --no-cont-batching").remark("-np 1 answers one request at a time"),
    value("-cram --cache-ram").honoured(),
    value("--cache-reuse"),
    switch("--no-cache-prompt").off("--cache-prompt").honoured(),
    switch("--cache-idle-slots --clear-idle").off("--no-cache-idle-slots --no-clear-idle"),
    value("-sps --slot-prompt-similarity"),
    value("--slot-save-path"),
    switch("--slots").off("--no-slots --slots-endpoint-disable").variable("ENDPOINT_SLOTS"),
    switch("--props").variable("ENDPOINT_PROPS"),
    switch("--models-autoload").off("--no-models-autoload").remark("a request always loads its model"),
    value("--models-memory-margin"),
    value("--stop-timeout"),
    switch("--dedup-cache-models"),
    value("--sleep-idle-seconds"),
    value("--tags"),
    switch("--reuse-port"),
    value("--sse-ping-interval"),
    value("--cors-methods"),
    value("--cors-headers"),
    switch("--cors-credentials").off("--no-cors-credentials"),
    value("--path").variable("STATIC_PATH"),
    value("--ui-config --webui-config"),
    value("--ui-config-file --webui-config-file"),
    switch("--ui-mcp-proxy --webui-mcp-proxy").off("--no-ui-mcp-proxy --no-webui-mcp-proxy"),
    switch("--ui-mcp-proxy-allow-private-urls"),
    switch("-ag --agent").off("-no-ag --no-agent").remark("the server runs no tools itself"),
    value("--tools").remark("the server runs no tools itself"),
    value("--tools-runtime"),
    switch("--allow-unauthenticated-tools"),
    value("--mcp-servers-config").remark("the server runs no tools itself"),
    value("--mcp-servers-json").remark("the server runs no tools itself"),
    switch("--spm-infill").honoured(),
    switch("--connect").refused("Hotseat opens no tunnel; leave it out"),
    value("--connect-code"),
    value("--ssl-key-file").refused(NO_TLS),
    value("--ssl-cert-file").refused(NO_TLS),
];

const TERMINAL: &[Entry] = &[
    value("-p --prompt").only(PROMPTED).honoured(),
    value("-f --file -bf --binary-file").only("run plan score").honoured(),
    value("-sys --system-prompt").only("run compare plan").honoured(),
    value("-sysf --system-prompt-file -spf").only("run compare plan").honoured(),
    switch("-e --escape")
        .off("--no-escape")
        .by_value(rules::escape, "Honoured. The default is off, except with `-no-cnv`."),
    switch("-cnv --conversation")
        .off("-no-cnv --no-conversation")
        .by_value(rules::conversation, "`-cnv` goes on to chat after a prompt; `-no-cnv` is `--raw`."),
    switch("--interactive -i -if --interactive-first").honoured(),
    switch("-st --single-turn").honoured(),
    switch("-mli --multiline-input").remark("a line is a turn"),
    switch("--display-prompt").off("--no-display-prompt"),
    switch("--verbose-prompt"),
    switch("--show-timings").off("--no-show-timings"),
    switch("-co --color"),
    switch("--simple-io"),
    value("-ptc --print-token-count"),
    value("--prompt-cache"),
    switch("--prompt-cache-all"),
    switch("--prompt-cache-ro"),
    value("--in-prefix").refused(PUT_IN_PROMPT),
    value("--in-suffix").refused(PUT_IN_PROMPT),
    switch("--in-prefix-bos").refused(PUT_IN_PROMPT),
    value("-o --output --output-file").only("run").refused("redirect standard output"),
    value("--server-base").refused("`run` loads its own model; use a client for a server"),
];

const BENCH: &[Entry] = &[
    value("-p --n-prompt").only("bench").honoured(),
    value("-n --n-gen").only("bench").honoured(),
    value("-d --n-depth").only("bench").honoured(),
    value("-pg --n-prompt-gen").only("bench").taking(WholeValue).honoured(),
    value("-r --repetitions").only("bench").honoured(),
    value("--delay").only("bench").honoured(),
    value("-o --output").only("bench").honoured(),
    value("-oe --output-err").only("bench").honoured(),
    switch("--progress"),
];

/// Where a line of llama-perplexity's may be given.
const SCORING: &str = "score plan";
const NO_TASKS: &str = "score measures only perplexity and KL divergence; run lm-evaluation-harness against serve";

const PERPLEXITY: &[Entry] = &[
    value("--chunks").only(SCORING).honoured().remark("It also bounds the windows that are read from a base."),
    value("--kl-divergence-base --save-all-logits").only(SCORING).honoured(),
    switch("--kl-divergence").only(SCORING).honoured(),
    value("-p --prompt").only("score").refused("in `score`, give the text with -f FILE, or -f - for a pipe"),
    value("--ppl-stride").only(SCORING).refused_unless(AtMost(0.0), "windows do not overlap; leave it out"),
    value("--ppl-output-type").only(SCORING).remark("-o json prints the figures for a program"),
    switch("--hellaswag").only(SCORING).refused(NO_TASKS),
    switch("--winogrande").only(SCORING).refused(NO_TASKS),
    switch("--multiple-choice").only(SCORING).refused(NO_TASKS),
    value("--hellaswag-tasks").only(SCORING),
    value("--winogrande-tasks").only(SCORING),
    value("--multiple-choice-tasks").only(SCORING),
];

const DRAFTS: &[Entry] = &[
    value("--spec-type").by_value(
        rules::spec_type,
        "Every `ngram-*` is our look-up. For EAGLE-3, DFlash and DSpark, look-up stands in. ik_llama.cpp's names are read too, with their `n_max` and `p_min`.",
    ),
    value("-md --model-draft --spec-draft-model").honoured(),
    value("-hfd -hfrd --hf-repo-draft --spec-draft-hf").variable("SPEC_DRAFT_HF_REPO HFD_REPO").honoured(),
    switch("--spec-default").honoured(),
    value("--spec-draft-n-max --draft --draft-n --draft-max").honoured(),
    value("--spec-draft-n-min --draft-min --draft-n-min").remark("a draft's length is chosen at every step"),
    value("--spec-draft-p-min --draft-p-min").honoured(),
    value("--spec-draft-p-split --draft-p-split -ps --p-split"),
    value("--spec-draft-n-ubatch"),
    value("--spec-draft-sampling"),
    switch("--spec-draft-backend-sampling").off("--no-spec-draft-backend-sampling"),
    value("--spec-draft-ctx-size -cd --ctx-size-draft"),
    value("--spec-draft-type-k -ctkd --cache-type-k-draft").variable("SPEC_DRAFT_CACHE_TYPE_K"),
    value("--spec-draft-type-v -ctvd --cache-type-v-draft").variable("SPEC_DRAFT_CACHE_TYPE_V"),
    value("--spec-draft-device -devd --device-draft").by_value(rules::draft_placement, "`none` keeps a draft model on the CPU. Otherwise it goes on the device of the output."),
    value("--spec-draft-ngl -ngld --gpu-layers-draft --n-gpu-layers-draft").by_value(rules::draft_placement, "Likewise with `0`."),
    value("--spec-draft-override-tensor -otd --override-tensor-draft"),
    switch("--spec-draft-cpu-moe -cmoed --cpu-moe-draft"),
    value("--spec-draft-n-cpu-moe --spec-draft-ncmoe -ncmoed --n-cpu-moe-draft"),
    value("--spec-draft-threads -td --threads-draft"),
    value("--spec-draft-threads-batch -tbd --threads-batch-draft"),
    value("--spec-draft-cpu-mask -Cd --cpu-mask-draft"),
    value("--spec-draft-cpu-mask-batch -Cbd --cpu-mask-batch-draft"),
    value("--spec-draft-cpu-range -Crd --cpu-range-draft"),
    value("--spec-draft-cpu-range-batch -Crbd --cpu-range-batch-draft"),
    value("--spec-draft-cpu-strict --cpu-strict-draft"),
    value("--spec-draft-cpu-strict-batch --cpu-strict-batch-draft"),
    value("--spec-draft-prio --prio-draft"),
    value("--spec-draft-prio-batch --prio-batch-draft"),
    value("--spec-draft-poll --poll-draft"),
    value("--spec-draft-poll-batch --poll-batch-draft"),
    value("--spec-draft-replace --spec-replace").taking(TwoValues),
    value("--spec-synth-len").honoured(),
    value("--spec-synth-rates").taking(WholeValue).honoured(),
    value("--spec-ngram-mod-n-min"),
    value("--spec-ngram-mod-n-max"),
    value("--spec-ngram-mod-n-match"),
    value("--spec-ngram-size-n --spec-ngram-simple-size-n --spec-ngram-map-k-size-n --spec-ngram-map-k4v-size-n"),
    value("--spec-ngram-size-m --spec-ngram-simple-size-m --spec-ngram-map-k-size-m --spec-ngram-map-k4v-size-m"),
    value("--spec-ngram-min-hits --spec-ngram-simple-min-hits"),
    value("--spec-ngram-map-k-min-hits --spec-ngram-map-k4v-min-hits"),
    value("--spec-ngram-check-rate"),
    value("-lcs --lookup-cache-static"),
    value("-lcd --lookup-cache-dynamic"),
];

const MEDIA: &[Entry] = &[
    value("-mm --mmproj").remark("images are refused"),
    value("-mmu --mmproj-url").remark("images are refused"),
    switch("--mmproj-auto").off("--no-mmproj --no-mmproj-auto"),
    switch("--mmproj-offload").off("--no-mmproj-offload"),
    value("-mmdev --mmproj-device"),
    value("--image-min-tokens"),
    value("--image-max-tokens"),
    value("--mtmd-batch-max-tokens"),
    value("--video-fps"),
    value("--video-timestamp-interval"),
    value("--video-ffmpeg-dir"),
    value("--media-path"),
    switch("--media-allow-private-urls"),
    value("--tts-lang"),
    value("--tts-voice"),
    switch("--tts-use-guide-tokens"),
    value("-mv --model-vocoder -hfv -hfrv --hf-repo-v -hffv --hf-file-v"),
    value("--image --audio --video").refused(TEXT_ONLY),
    switch("--embeddings --embedding -embd").refused(TEXT_ONLY),
    switch("--reranking --rerank").refused(TEXT_ONLY),
    value("--pooling"),
    value("--embd-normalize"),
    value("--attention").refused_unless(OneOf("causal"), TEXT_ONLY),
];

const LOGS: &[Entry] = &[
    switch("--usage").by_value(rules::usage, "As `hotseat --help`."),
    switch("--version").by_value(rules::version, "As `hotseat --version`."),
    switch("--list-devices").by_value(rules::list_devices, "As `hotseat devices`."),
    switch("--completion-bash").by_value(rules::completion_bash, "As `hotseat completions bash`."),
    switch("-cl --cache-list").refused("downloads are in Hugging Face's cache, which `hf cache ls` lists"),
    switch("-v --verbose --log-verbose"),
    value("-lv --verbosity --log-verbosity"),
    value("--log-file").remark("messages go to standard error"),
    switch("--log-disable"),
    switch("--log-enable --log-new --log-append"),
    switch("--log-colors"),
    switch("--log-jsonl").off("--no-log-jsonl"),
    switch("--log-prefix").off("--no-log-prefix"),
    switch("--log-timestamps").off("--no-log-timestamps"),
    value("--log-format"),
    value("--log-prompts-dir"),
    value("-ld --logdir"),
    switch("--perf").off("--no-perf"),
    switch("-dkvc --dump-kv-cache"),
];

const IK: &[Entry] = &[
    switch("-fmoe --fused-moe").off("-no-fmoe --no-fused-moe"),
    switch("-rtr --run-time-repack"),
    value("-mla --mla-use --mla-attn"),
    value("-amb --attention-max-batch --attn-max-batch"),
    value("-ser --smart-expert-reduction")
        .taking(WholeValue)
        .by_value(rules::expert_reduction, "Refused unless it is off: every chosen expert is computed."),
    switch("-ger --grouped-expert-routing"),
    switch("-gr --graph-reuse").off("-no-gr --no-graph-reuse"),
    switch("-no-fug --no-fused-up-gate"),
    switch("-no-mmad --no-fused-mul-multiadd"),
    switch("-ooae --offload-only-active-experts").off("-no-ooae --no-offload-only-active-experts"),
    value("-op --offload-policy").taking(WholeValue),
    switch("-mqkv --merge-qkv"),
    switch("-muge --merge-up-gate-experts --merge-up-gate-exps"),
    switch("-rcache --rope-cache"),
    switch("-thp --transparent-huge-pages"),
    switch("-vq --validate-quants"),
    switch("-khad --k-cache-hadamard"),
    switch("-vhad --v-cache-hadamard"),
    value("-ctk-first --cache-type-k-first -ctk-last --cache-type-k-last").taking(WholeValue),
    value("-ctv-first --cache-type-v-first -ctv-last --cache-type-v-last").taking(WholeValue),
    value("-ictk --indexer-cache-type-k"),
    switch("-dsa --dsa"),
    switch("-fidx --fused-indexer-topk"),
    switch("--swa-compress"),
    value("-fdn --fused-delta-net"),
    switch("-smgs --split-mode-graph-scheduling"),
    switch("-smf16 --split-mode-f16 -smf32 --split-mode-f32"),
    switch("-sas --scheduler-async"),
    value("-grt --graph-reduce-type"),
    value("-gap --graph-attn-precision"),
    value("-cuda --cuda-params").taking(WholeValue),
    value("--max-gpu"),
    value("-mea --max-extra-alloc"),
    value("--fit-margin -gfm --gpu-fit-margin"),
    value("-wgt --worst-graph-tokens"),
    switch("--defer-experts").remark(FROM_DISK),
    switch("--prefetch-experts").remark(FROM_DISK),
    value("--prefetch-experts-threads"),
    switch("-wb --warmup-batch"),
    switch("-mtp --multi-token-prediction")
        .off("-no-mtp --no-multi-token-prediction")
        .by_value(rules::multi_token_prediction, "As `--spec-type draft-mtp`; turned off, as `--spec-type none`."),
    value("-mtprot --mtp-requantize-output-tensor"),
    value("-draft --draft-params"),
    value("--spec-stage"),
    switch("--spec-autotune"),
    value("--spec-ckpt-mode --recurrent-ckpt-mode"),
    value("-ctx-ckpt-i --ctx-checkpoints-interval"),
    value("-ctx-ckpt-t --ctx-checkpoints-tolerance"),
    value("-ctx-ckpt-e --ctx-checkpoints-eviction"),
    value("-crs --cache-ram-similarity"),
    value("-cram-n-min --cache-ram-n-min"),
    value("--reasoning-tokens"),
    switch("-ptcall --parallel-tool-calls"),
    switch("--peg"),
    value("--minilog"),
    switch("--dry-run").refused("use `hotseat plan`"),
    value("-tm --threads-mtmd"),
    value("--banned-string-file").refused("use --logit-bias for single tokens"),
    value("-w").only("bench").remark("every row is warmed up"),
    value("-tgb --threads-gen-batch").only("bench").taking(WholeValue).remark("use -t"),
    value("-gp").only("bench").taking(WholeValue).refused("for -gp PP,TG give -d PP -n TG"),
    switch("--print-overrides"),
];
