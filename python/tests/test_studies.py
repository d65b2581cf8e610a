"""Sweeps and their results, against the command line's."""

import csv
import doctest
import filecmp
import io
import json
import re
from pathlib import Path

import numpy as np
import pandas
import pytest
from speed import PythonLru
from support import command_line, command_line_rows, figures_of, one_layer, reacting, routing

import hotseat

ROOT = Path(__file__).parents[2]
POLICIES = "default,lru,slru:protected=0.2/0.8,pinned,belady"
SIZES = "0,10-20+10,40%,70MiB"
FIGURES = {
    "link_gbs": 6.8,
    "cpu_gbs": 20,
    "gpu_gbs": 90,
    "ram_gbs": 22,
    "rest_ms": 2,
    "overlapped_ms": 0.5,
    "logits_ms": 0.2,
}
FIGURES |= {"further_token_ms": 0.3, "cpu_overhead_us": 7, "gpu_overhead_us": 11, "upload_overhead_us": 13}


def flags(options):
    """Keyword arguments as the command line's options of the same names."""
    for name, value in options.items():
        yield "--" + name.replace("_", "-")
        if value is not True:
            yield value


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"upload_mib": 4.5},
        {"upload_mib": "auto", "machine": "laptop"},
        {"on_miss": "split:0.3", "warmup": 11, "reset_per_request": True, "token_mib": 900, "threads": 1},
        {"batch": 2},
    ],
)
def test_rows_are_the_command_lines(path, options):
    rows = hotseat.compare(path, POLICIES, SIZES, **options).rows()
    expected = command_line_rows(path, "--policies", POLICIES, "--sizes", SIZES, *flags(options))
    assert [list(row.items()) for row in rows] == [list(row.items()) for row in expected]


@pytest.mark.filterwarnings("ignore:.*left out")
def test_defaults_breakdowns_and_a_profile_are_the_command_lines(path):
    study = hotseat.compare(path, profile=path)
    assert study.rows() == command_line_rows(path, "--profile", path)
    study = hotseat.compare(path, "pinned,lru", "40%", profile=path)
    for by in ("layer", "request", "time"):
        options = ["--policies", "pinned,lru", "--sizes", "40%", "--profile", path, "--by", by]
        assert study.rows(by) == command_line_rows(path, *options)


@pytest.mark.filterwarnings("ignore::hotseat.HotseatWarning")
@pytest.mark.parametrize("name", ["rationed.jsonl.gz", "served.jsonl", "reset.jsonl", "profiled.jsonl.gz"])
@pytest.mark.parametrize("options", [{}, {"upload_mib": "unlimited"}])
def test_recorded_runs_replay_as_on_the_command_line_and_through_arrays(name, options):
    path = ROOT / "cli/tests/released/traces" / name
    rows = hotseat.compare(path, "recorded,lru", "50%", **options).rows()
    assert rows == command_line_rows(path, "--policies", "recorded,lru", "--sizes", "50%", *flags(options))

    again = hotseat.Trace(**hotseat.Trace.read(path).to_arrays())
    assert list(map(figures_of, hotseat.compare(again, "recorded,lru", "50%", **options).rows())) == list(
        map(figures_of, rows)
    )


def test_a_stated_machine_is_the_command_lines(path):
    for figures in ({"cpu_gbs": 20}, FIGURES | {"shared_queue": True}):
        machine = hotseat.Machine("laptop", **figures)
        stated = ["--machine", "laptop", *flags(figures)]
        rows = hotseat.compare(path, "lru", "40%", machine=machine, batch=2).rows()
        assert rows == command_line_rows(path, "--policies", "lru", "--sizes", "40%", "--batch", 2, *stated)
        assert rows[0]["machine"] == str(machine)

    (expected,) = command_line_rows("--hit-rate", 0.7, "--token-mib", 900, "--machine", "workstation")
    predicted = hotseat.Machine("workstation").predict(hit_rate=0.7, token_mib=900)
    assert predicted["predicted_ts_cpu"] > 0 and predicted.items() <= expected.items()
    assert "workstation" in hotseat.Machine.presets()


def test_a_ram_cache_is_the_command_lines(path, tmp_path):
    for options in (
        {"ram_sizes": "30%,60%", "ram_policies": "default,lru,belady", "machine": "cpu-only"},
        {"ram_sizes": "50%", "sizes": "25%,30%", "batch": 2},
    ):
        assert hotseat.compare(path, **options).rows() == command_line_rows(path, *flags(options))

    disk = {"disk_gbs": 1.5, "disk_latency_us": 80}
    plan = tmp_path / "plan.json"
    plan.write_text(json.dumps({"machine": {"version": 1, "cpu_gbs": 9, "rest_ms": 2, "logits_ms": 1, "disk": disk}}))
    machine = hotseat.Machine.of_plan(plan)
    assert machine == hotseat.Machine("cpu-only", cpu_gbs=9, rest_ms=2, logits_ms=1, **disk)
    (row,) = hotseat.compare(path, ram_policies=PythonLru, ram_sizes="50%", machine=machine).rows()
    (expected,) = command_line_rows(path, "--ram-cache-policy", "lru", "--ram-sizes", "50%", "--machine-of", plan)
    assert row["machine"] == str(machine) and row["disk_reads"] > 0
    assert all(row[column] == expected[column] for column in ("disk_reads", "predicted_ts", "machine"))


def test_the_clock_gives_the_time_worked_out_on_paper():
    # An expert of 100 MB takes the CPU 2 ms, the link 10 ms and the GPU 0.25 ms, and the rest of a token takes 5 ms.
    # So the first token misses, the second finds its hit still on the way, and the third has it on the GPU.
    machine = hotseat.Machine(link_gbs=10, cpu_gbs=50, gpu_gbs=400, ram_gbs=100, rest_ms=5)
    row = hotseat.replay(one_layer(0, 0, 0, expert_bytes=100_000_000), PythonLru, 1, machine=machine)
    assert (row["hits"], row["predicted_late"]) == (2, 1)
    assert row["predicted_ts"] == pytest.approx(3 / (7e-3 + 7e-3 + 5.25e-3), abs=1e-3)


@pytest.mark.parametrize("count", [1, 2])
def test_the_table_the_report_and_the_figures_are_the_command_lines(path, tmp_path, count):
    paths = [path, tmp_path / "other.npz"][:count]
    hotseat.Trace(**routing(seed=1)).save(tmp_path / "other.npz")
    study = hotseat.compare(paths, POLICIES, "25%,50%", timed_modes="asked")
    arguments = [*paths, "--policies", POLICIES, "--sizes", "25%,50%", "--timed-modes", "asked"]
    assert str(study) == command_line(*arguments)
    assert study.winners("misses") == command_line_rows(*arguments, "--winners", "--rank-by", "misses")

    outputs = ["--report", tmp_path / "theirs.html", "--plots", tmp_path / "plots"]
    printed = command_line(*arguments, *outputs, "--rank-by", "time", "--draw", "lru,belady", "--plot-width", "column")
    choices = {"rank_by": "time", "draw": ["lru", "belady"]}
    assert study.table("time") == printed
    study.save_report(tmp_path / "ours.html", **choices)
    assert filecmp.cmp(tmp_path / "ours.html", tmp_path / "theirs.html", shallow=False)

    figures = study.figures(width="column", **choices)
    assert set(figures) == {file.stem for file in (tmp_path / "plots").iterdir()}
    for name, figure in figures.items():
        for file in (f"{name}.svg", f"{name}.csv"):
            figure.save(tmp_path / file)
            assert filecmp.cmp(tmp_path / file, tmp_path / "plots" / file, shallow=False)
        assert len(figure.data) == len(list(csv.DictReader(io.StringIO(figure.csv))))
    assert study.figure(**choices).name == ("speed" if count == 1 else "summary")


def test_pandas_takes_the_rows_and_the_ranking_agrees_with_them(trace):
    study = hotseat.compare(trace, ["default", PythonLru, "belady"], np.array([12, 24]))
    rows = pandas.DataFrame(study.rows()).set_index(["policy", "size"])
    ranking = pandas.DataFrame(study.ranking()).set_index(["policy", "size"]).loc[rows.index]
    np.testing.assert_allclose(ranking["value"], 100 * (rows["misses"] + rows["prefetches"]) / rows["accesses"])
    assert (ranking["low"] < ranking["value"]).all() and (ranking["value"] < ranking["high"]).all()
    assert {row["series"] for row in study.figure("ram_reads", draw=PythonLru).data} == {"PythonLru"}


def test_a_notebook_shows_names_as_text():
    trace = one_layer(0, 1, 0, model="<b>$x$</b>")
    study = hotseat.compare(trace, "lru", 1)
    assert r"\<b\>\$x\$" in study._repr_markdown_()
    assert "&lt;b&gt;" in study.figure()._repr_svg_() and "<b>" not in study.figure()._repr_svg_()


def test_parts_may_add_up_to_the_whole_rest():
    assert "rest 9 ms" in str(hotseat.Machine(rest_ms=9, overlapped_ms=4, logits_ms=5))


def test_a_machine_that_cannot_be_used_gives_a_warning():
    with pytest.warns(hotseat.HotseatWarning, match="`machine` is not used.*`token_mib`"):
        hotseat.replay(one_layer(0, 1), "lru", 1, machine="laptop")
    assert hotseat.replay(one_layer(0, 1), "lru", 1, machine="laptop", token_mib=100)["predicted_ts"] > 0


def test_a_missing_signal_is_named_as_an_argument():
    with pytest.warns(hotseat.HotseatWarning) as caught:
        hotseat.compare(one_layer(0, 1), sizes=1)
    assert any("`scores=` and `look_ahead=`" in str(warning.message) for warning in caught)
    for signal in ("scores", "look_ahead"):
        with pytest.raises(hotseat.PolicyError, match=f"`{signal}=` in `hotseat.Trace`"):
            hotseat.replay(one_layer(0, 1), reacting(print, [signal]), 1)


def test_a_default_that_does_not_suit_the_trace_is_left_out_with_a_warning():
    with pytest.warns(hotseat.HotseatWarning, match="left out") as caught:
        rows = hotseat.compare(one_layer(0, 1, 2), sizes=2).rows()
    suited = [row["policy"] for row in hotseat.builtin_policies() if set(row["needs"]) <= {"future"}]
    assert [row["policy"] for row in rows] == suited
    assert {warning.filename for warning in caught} == {__file__}


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ({"policies": "lur"}, hotseat.PolicyError, "choose from"),
        ({"policies": "router-score"}, hotseat.PolicyError, "needs router weights"),
        ({"policies": "recorded"}, hotseat.TraceError, "records no policy"),
        ({"policies": []}, hotseat.OptionError, "`policies` is empty"),
        ({"policies": [len]}, TypeError, "subclass of hotseat.Policy"),
        ({"sizes": 0.25}, hotseat.OptionError, '"25%"'),
        ({"sizes": -1}, hotseat.OptionError, "give a number of slots"),
        ({"sizes": "9MiB"}, hotseat.OptionError, "does not give its experts' sizes"),
        ({"sizes": "1-99999999"}, hotseat.OptionError, "no range of at most"),
        ({"warmup": 3}, hotseat.OptionError, "`warmup` leaves none"),
        ({"warmup": -1}, hotseat.OptionError, "`warmup` takes a whole number"),
        ({"upload_mib": 1}, hotseat.OptionError, "`upload_mib` needs the experts' sizes"),
        ({"upload_mib": float("nan")}, hotseat.OptionError, "`upload_mib` takes a number"),
        ({"upload_mib": "auto"}, hotseat.OptionError, "with a `machine`"),
        ({"on_miss": "gpu"}, hotseat.OptionError, "split:0.3"),
        ({"machine": "toaster"}, hotseat.OptionError, "choose from desktop"),
        ({"batch": 2}, hotseat.TraceError, "needs that many requests"),
        ({"profile": one_layer(0, 7)}, hotseat.PolicyError, "record one from this model"),
        ({"warm_up": 1}, TypeError, "no option `warm_up`"),
        ({"traces": np.zeros((2, 1, 1))}, TypeError, "hotseat.Trace makes one of arrays"),
    ],
)
def test_a_mistake_is_explained(arguments, error, cause):
    with pytest.raises(error, match=cause):
        hotseat.compare(**{"traces": one_layer(0, 1, 2), "policies": "lru", "sizes": 2, **arguments})


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda study: study.rows("token"), "`by` takes"),
        (lambda study: study.table("time"), "give `token_mib`"),
        (lambda study: study.ranking("speed"), "no measure"),
        (lambda study: study.figure("pie"), "choose from fetches"),
        (lambda study: study.figure(width="1in"), "column"),
        (lambda study: study.figure(draw="fifo"), "fifo"),
        (lambda study: study.figure().save("figure.png"), "must end in .svg"),
        (lambda _: hotseat.replay(one_layer(0, 1), "lru,fifo", 1), "`compare` runs a sweep"),
        (lambda _: hotseat.Machine(link_gbs=0), "`link_gbs` takes a number"),
        (lambda _: hotseat.Machine(ram_gbs=1), "`ram_gbs` is below"),
        (lambda _: hotseat.Machine(overlapped_ms=99), "parts of `rest_ms`"),
    ],
)
def test_a_mistake_after_the_sweep_is_explained(mistake, cause):
    study = hotseat.compare(one_layer(0, 1, 2), "lru", [1, 2])
    with pytest.raises(hotseat.OptionError, match=cause):
        mistake(study)


@pytest.mark.parametrize("module", [hotseat, hotseat.machine, hotseat.policy, hotseat.study, hotseat.traces])
def test_the_docstrings_examples_hold(module):
    result = doctest.testmod(module)
    assert result.attempted > 0 and result.failed == 0


def test_the_manuals_code_runs(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("t.jsonl.gz").write_bytes(path.read_bytes())
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(encoding="utf-8"), re.DOTALL)
    assert len(blocks) > 3
    exec("\n".join(blocks), {})  # noqa: S102
