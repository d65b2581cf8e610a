"""Has a released build of Hotseat write one file of each stored format, and records its interface. See README.md.

Usage: write.py PROGRAM
"""

import contextlib
import hashlib
import http.server
import json
import os
import re
import shutil
import struct
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy

PROGRAM = Path(sys.argv[1]).resolve()
FIXTURES = Path(__file__).resolve().parent
# Receipts and the names of quantised files hold absolute paths, so the place is fixed and names nobody.
WORK = Path("/tmp/released")
COMMIT = "c" * 40
ENVIRONMENT = os.environ | {
    "HOTSEAT_CACHE": str(WORK / "cache"),
    "HF_HOME": str(WORK / "hf"),
    "HF_HUB_CACHE": str(WORK / "hf/hub"),
    "HF_HUB_OFFLINE": "0",
    "HF_TOKEN": "",
    "HOTSEAT_CPU_KERNELS": "portable",
    "NO_PROXY": "*",
}
MODEL = "-m model -dev cpu -t 1 -c 256"
CACHE = "--moe-cache-mib 0.035"
REPLY = "-n 12 -s 1 --ignore-eos"


def run(line: str) -> str:
    command = [str(PROGRAM), *line.split()]
    return subprocess.run(command, cwd=WORK, env=ENVIRONMENT, check=True, stdout=subprocess.PIPE, text=True).stdout


def read_json(name: str) -> Any:
    return json.loads((WORK / name).read_text())


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=1) + "\n")


def keep(name: str, folder: str) -> None:
    (FIXTURES / folder).mkdir(exist_ok=True)
    shutil.copy(WORK / name, FIXTURES / folder)


def write_model() -> None:
    """A random Mixtral in F16. Its heads make 256 columns, so that `--quantize q4_k` finds a matrix for Q4_K."""
    shapes: dict[str, tuple[int, ...]] = {"model.embed_tokens": (257, 32), "model.norm": (32,)}
    for layer in (f"model.layers.{index}" for index in range(2)):
        shapes |= {f"{layer}.input_layernorm": (32,), f"{layer}.post_attention_layernorm": (32,)}
        shapes |= {f"{layer}.self_attn.q_proj": (256, 32), f"{layer}.self_attn.o_proj": (32, 256)}
        shapes |= {f"{layer}.self_attn.k_proj": (32, 32), f"{layer}.self_attn.v_proj": (32, 32)}
        shapes[f"{layer}.block_sparse_moe.gate"] = (5, 32)
        shapes |= {f"{layer}.block_sparse_moe.experts.{e}.w{w}": (32, 32) for e in range(5) for w in (1, 2, 3)}
    random = numpy.random.default_rng(1)
    header = {}
    data = b""
    for name, shape in shapes.items():
        values = random.normal(0, shape[1] ** -0.5, shape) if len(shape) == 2 else numpy.ones(shape)
        end = len(data) + 2 * values.size
        header[f"{name}.weight"] = {"dtype": "F16", "shape": shape, "data_offsets": [len(data), end]}
        data += values.astype("<f2").tobytes()
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)

    folder = WORK / "model"
    folder.mkdir()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)
    config = {"model_type": "mixtral", "vocab_size": 257, "hidden_size": 32, "intermediate_size": 32}
    config |= {"num_hidden_layers": 2, "num_attention_heads": 8, "num_key_value_heads": 1, "head_dim": 32}
    config |= {"num_local_experts": 5, "num_experts_per_tok": 2, "max_position_embeddings": 512}
    config |= {"rms_norm_eps": 1e-5, "rope_theta": 1e4, "tie_word_embeddings": True, "eos_token_id": 256}
    write_json(folder / "config.json", config)
    pieces = [f"<0x{byte:02X}>" for byte in range(256)]
    end_token = {"id": 256, "content": "<end>", "special": True}
    end_token |= {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    bpe = {"type": "BPE", "vocab": {piece: id for id, piece in enumerate(pieces)}, "merges": [], "byte_fallback": True}
    (folder / "tokenizer.json").write_text(json.dumps({"version": "1.0", "added_tokens": [end_token], "model": bpe}))
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}assistant: "
    write_json(folder / "tokenizer_config.json", {"chat_template": template})

    writer = gguf.GGUFWriter(folder / "vocabulary-Q4_K_M.gguf", "llama")
    writer.add_tokenizer_model("llama")
    writer.add_token_list(pieces)
    writer.add_token_scores([0.0] * 256)
    writer.add_token_types([gguf.TokenType.BYTE] * 256)
    writer.add_add_space_prefix(False)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    shutil.copytree(folder, FIXTURES / "model", dirs_exist_ok=True)


@contextlib.contextmanager
def serving(options: str) -> Iterator[str]:
    command = [str(PROGRAM), *f"serve --port 0 {options}".split()]
    with subprocess.Popen(command, cwd=WORK, env=ENVIRONMENT, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr
            address = next(line for line in server.stderr if "http://" in line).split()[-1]
            while ask(address, "GET /health")[0] != 200:
                time.sleep(0.05)
            yield address
        finally:
            server.terminate()
            server.communicate()


def ask(address: str, route: str, body: Any = None) -> tuple[int, str]:
    method, path = route.split()
    request = urllib.request.Request(address + path, None if body is None else json.dumps(body).encode(), method=method)
    try:
        reply = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
    except urllib.error.HTTPError as refusal:
        reply = refusal
    return reply.status, reply.read().decode()


def complete(address: str, prompt: str) -> None:
    assert (
        ask(address, "POST /completion", {"prompt": prompt, "n_predict": 12, "seed": 1, "ignore_eos": True})[0] == 200
    )


def live_replay(trace: str, options: str = "--sizes 0.035MiB") -> dict[str, Any]:
    """The replay of a run that has just ended, with the counts that the run itself reported."""
    keep(trace, "traces")
    live = read_json("stats.json")["decode"]
    counts = {key: live[key] for key in ("accesses", "misses", "uploads", "upload_bytes")}
    counts["hits"] = live["hits"] + live["late"]
    return {"trace": trace, "options": f"--policies recorded {options}", "counts": counts}


def write_traces() -> dict[str, Any]:
    (WORK / "prompts").write_text("One thing\nAnother\n")
    replies = f"run {MODEL} {REPLY} --prompts prompts --stats stats.json"
    replays = []

    # Without a cache there are no live hits, so these counts are the release's own replays.
    run(f"{replies} --trace uncached.jsonl")
    keep("uncached.jsonl", "traces")
    for policy in ("belady", "router-score", "lru --reset-per-request"):
        options = f"--sizes 5 --policies {policy}"
        (row,) = json.loads(run(f"compare uncached.jsonl {options} -o json"))
        counts = {key: row[key] for key in ("accesses", "hits", "misses", "uploads", "upload_bytes")}
        replays.append({"trace": "uncached.jsonl", "options": options, "counts": counts})

    run(f"{replies} {CACHE} --upload-mib 0.002 --trace rationed.jsonl.gz")
    replays.append(live_replay("rationed.jsonl.gz"))
    run(f"{replies} {CACHE} --cache-policy pinned --profile uncached.jsonl --trace profiled.jsonl.gz")
    replays.append(live_replay("profiled.jsonl.gz"))
    on_gpu = "-dev wgpu0 -ngl 99 -cmoe --on-miss split:0.5 --upload-mib 0.002"
    run(f"{replies} {CACHE} {on_gpu} --cache-policy slru --trace split.jsonl.gz")
    replays.append(live_replay("split.jsonl.gz"))
    # A cache that serves only one layer puts `pools` in the header.
    run(f"{replies} -dev wgpu0 -ngl 99 -ncmoe 1 --moe-cache-mib 0.02 --on-miss upload --trace pools.jsonl.gz")
    replays.append(live_replay("pools.jsonl.gz", "--sizes 0.02MiB"))
    run(f"bench {MODEL} {CACHE} --cache-policy lru -p 0 -n 6 -r 2 --no-warmup --stats stats.json --trace reset.jsonl")
    replays.append(live_replay("reset.jsonl"))

    server = f"{MODEL} {CACHE} --cache-policy lru --cache-state state.jsonl"
    with serving(f"{server} --upload-mib unlimited") as address:
        complete(address, "One thing")
        resident = json.loads(ask(address, "GET /cache/map")[1])["resident"]
    keep("state.jsonl", "traces")
    steps = len((WORK / "state.jsonl").read_text().splitlines()) - 1
    with serving(f"{server} --upload-mib 0.004 --stats stats.json --trace served.jsonl") as address:
        complete(address, "Another")
        assert ask(address, "POST /cache", {"policy": "lfu"})[0] == 200
        complete(address, "A third")
    replays.append(live_replay("served.jsonl", f"--sizes 0.035MiB --warmup {steps}"))
    return {"replays": replays, "resident": resident}


def write_quantized() -> dict[str, Any]:
    (WORK / "text").write_text("Stored by the first release, and read by every later one.")
    keep("text", ".")
    perplexities = {}
    for kind in ("q8_0", "q4_k"):
        perplexities[kind] = float(run(f"score {MODEL} -f text --quantize {kind}").split()[1])
        (file,) = (WORK / "cache/quantized").glob(f"*-{kind}.gguf")
        keep(str(file), "quantized")
    source = WORK / "model/model.safetensors"
    seconds, nanoseconds = divmod(source.stat().st_mtime_ns, 10**9)
    modified = {"secs_since_epoch": seconds, "nanos_since_epoch": nanoseconds}
    stamp = {"path": str(source), "size": source.stat().st_size, "modified": modified}
    return {"source": stamp, "perplexities": perplexities}


def write_calibration() -> None:
    """The names of the hardware are replaced, since a test puts those of its own machine there."""
    cpu, gpu = json.loads(run("devices -t 1 -o json"))
    (FIXTURES / "calibration").mkdir(exist_ok=True)
    for file in (WORK / "cache/calibration").iterdir():
        text = file.read_text().replace(cpu["name"], "PROCESSOR")
        text, is_gpu = re.subn(re.escape(gpu["name"]) + ".* PROCESSOR", "ADAPTER PROCESSOR", text)
        (FIXTURES / "calibration" / ("gpu.json" if is_gpu else "cpu.json")).write_text(text)


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves the model without redirects, which the release cannot follow. `owner/gguf` has only the GGUF file."""

    def do_GET(self) -> None:
        wants_gguf = "owner/gguf" in self.path
        files = [file for file in sorted((WORK / "model").iterdir()) if (file.suffix == ".gguf") == wants_gguf]
        if "/tree/" in self.path:
            listing = [{"type": "file", "oid": "", "path": file.name, "size": file.stat().st_size} for file in files]
            body = json.dumps(listing).encode()
        else:
            body = (WORK / "model" / self.path.rsplit("/", 1)[1]).read_bytes()
        # The hub names a small file by its Git object id, and a large one by its SHA-256.
        is_small = self.path.endswith(".json")
        digest = hashlib.sha1(b"blob %d\0" % len(body) + body) if is_small else hashlib.sha256(body)
        self.send_response(200)
        self.send_header("ETag", f'"{digest.hexdigest()}"')
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET


def write_downloads() -> dict[str, Any]:
    hub = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    threading.Thread(target=hub.serve_forever, daemon=True).start()
    ENVIRONMENT["HF_ENDPOINT"] = f"http://127.0.0.1:{hub.server_port}"
    downloads = []
    for name, need, command, original in [
        ("owner/whole", "Everything", "score -dev cpu -t 1 -f text", "model"),
        ("owner/text", "Text", "tokenize -f text", "model"),
        ("owner/gguf", "Text", "tokenize -f text", "model/vocabulary-Q4_K_M.gguf"),
        ("owner/gguf:q4_k_m", "Text", "tokenize -f text", "model/vocabulary-Q4_K_M.gguf"),
    ]:
        earlier = set(WORK.glob("cache/verified/*"))
        run(f"{command} -m {name}")
        (receipt,) = set(WORK.glob("cache/verified/*")) - earlier
        keep(str(receipt), "verified")
        downloads.append({"name": name, "need": need, "command": command, "original": original})
    hub.shutdown()

    # A list and not a copy, which would hold links, and the model twice.
    originals = {file.read_bytes(): f"model/{file.name}" for file in (WORK / "model").iterdir()}
    layout = {}
    for path in sorted((WORK / "hf").rglob("*")):
        name = str(path.relative_to(WORK))
        if path.is_symlink():
            layout[name] = {"link": str(path.readlink())}
        elif path.is_file():
            contents = path.read_bytes()
            layout[name] = {"copy": originals[contents]} if contents in originals else {"text": contents.decode()}
    return {"downloads": downloads, "layout": layout}


def options_of(command: str) -> list[str]:
    """Each option of the help as `SPELLING,SPELLING... VALUE,VALUE...`: all values that it lists, or one that suits."""
    samples = {"JSON": "{}", "REGEX=DEVICE": "exps=CPU", "SHAPE": "qwen3-30b-a3b", "MODE": "upload", "MIB": "64"}
    samples |= {"POLICY": "lru", "POLICIES": "lru", "FILE.html": "a.html", "FILE": "a.npz", "DEVICE": "cpu"}
    samples |= {"HOST": "127.0.0.1", "ORIGIN": "*"}
    options = []
    for entry in re.split(r"\n(?= {2,6}-{1,2}[a-z])", run(f"help {command}").split("\nExample")[0])[1:]:
        usage = re.split(r" {2,}|\n", entry.strip())[0]
        spellings = re.findall(r"(?<!\S)--?[a-z][\w-]*", usage) + re.findall(r"\[(?:alias: )?(--?[a-z-]+)\]", entry)
        values = re.findall(r"^ +- ([\w+-]+)", entry, re.MULTILINE)
        if listed := re.search(r"\[possible\s+values: ([^]]+)\]", entry):
            values = "".join(listed[1].split()).split(",")
        elif not values and (placeholder := re.search("<(.+)>", usage)):
            values = ["lru" if "--policies" in usage else samples.get(placeholder[1], "1")]
        if "--help" not in spellings:
            options.append(f"{','.join(spellings)} {','.join(values)}".strip())
    return options


def fields_of(value: Any, path: str = "") -> dict[str, str]:
    """The type of each field that is not an object or a list, by paths such as `.choices[].text`."""
    if isinstance(value, dict):
        parts = [fields_of(inner, f"{path}.{key}") for key, inner in value.items()]
    elif isinstance(value, list):
        parts = [fields_of(inner, f"{path}[]") for inner in value]
    else:
        return {path: {bool: "boolean", str: "string", type(None): "null"}.get(type(value), "number")}
    fields: dict[str, str] = {}
    for part in parts:
        fields |= {name: kind for name, kind in part.items() if fields.get(name, "null") == "null"}
    return fields


def listed_fields(text: str) -> str:
    """The fields of JSON, of a stream's chunks or of Prometheus's text, as `PATH=TYPE PATH=TYPE...`."""
    if "data: " in text:
        value = [json.loads(chunk) for chunk in re.findall(r"^data: (\{.*)", text, re.MULTILINE)]
    elif text.startswith("# HELP"):
        return " ".join(f".{name}=string" for name in re.findall(r"^# TYPE (\S+)", text, re.MULTILINE))
    else:
        value = json.loads(text)
    return " ".join(f"{path}={kind}" for path, kind in fields_of(value).items())


def record_routes() -> dict[str, Any]:
    # The bias makes every reply "aaa", whatever the machine's rounding.
    reply = {"max_tokens": 3, "temperature": 0, "logit_bias": {"97": 100}}
    messages = {"messages": [{"role": "user", "content": "hi"}]}
    stream = {"stream": True, "stream_options": {"include_usage": True}}
    requests: list[tuple[str, Any]] = []
    body: Any
    for path, body in [
        ("/chat/completions /v1/chat/completions", messages | reply | {"logprobs": True, "top_logprobs": 1}),
        ("/completion /completions /v1/completion", {"prompt": "hi", "n_probs": 1} | reply),
        ("/v1/completions", {"prompt": "hi", "logprobs": 1} | reply),
    ]:
        requests += [(f"POST {path}", body), (f"POST {path}", body | stream)]
    for path, body in [
        ("/tokenize", {"content": "hi"}),
        ("/tokenize", {"content": "hi", "with_pieces": True}),
        ("/detokenize", {"tokens": [104]}),
        ("/apply-template", messages),
        ("/cache", {"policy": "slru"}),
        ("/chat/completions", {"messages": 1}),
    ]:
        requests.append((f"POST {path} /v1{path}", body))
    for path in ("/health", "/models", "/props", "/metrics", "/cache", "/cache/map"):
        requests.append((f"GET {path} /v1{path}", None))

    options = f"{MODEL} {CACHE} --upload-mib 1 --shadow lru"
    routes = []
    with serving(options) as address:
        for route, body in requests:
            method, *paths = route.split()
            status, text = ask(address, f"{method} {paths[0]}", body)
            routes.append({"method": method, "paths": paths, "body": body, "status": status})
            routes[-1]["fields"] = listed_fields(text)
    return {"options": options, "requests": routes}


def record_interface() -> dict[str, Any]:
    commands = ["run", "serve", "compare", "bench", "plan", "score", "devices", "tokenize", "template", "completions"]
    outputs = {
        line: listed_fields(run(line))
        for line in (
            f"plan {MODEL} --deterministic -o json",
            f"bench {MODEL} {CACHE} -p 4 -n 2 -r 2 -o json",
            "compare traces/uncached.jsonl --policies lru --sizes 5 -o json",
        )
    }
    line = f"run {MODEL} {CACHE} -p hi -n 3 --ignore-eos --stats stats.json --timeline timeline.json"
    run(line)
    keep("timeline.json", ".")
    return {
        "options": {command: options_of(command) for command in commands},
        "outputs": outputs,
        "run": {"line": line, "stats": listed_fields((WORK / "stats.json").read_text())},
        "server": record_routes(),
    }


def main() -> None:
    for folder in ("model", "traces", "quantized", "calibration", "verified"):
        shutil.rmtree(FIXTURES / folder, ignore_errors=True)
    WORK.mkdir()
    try:
        write_model()
        stored = {"root": str(WORK)} | write_traces() | write_quantized() | write_downloads()
        write_json(FIXTURES / "stored.json", stored)
        write_calibration()
        shutil.copytree(FIXTURES / "traces", WORK / "traces")
        write_json(FIXTURES / "interface.json", record_interface())
    finally:
        shutil.rmtree(WORK)


main()
