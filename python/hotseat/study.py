"""Replays and sweeps, and their results."""

import json
import numbers
import os
import re
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypedDict

from . import _checks, _native
from .errors import HotseatWarning, OptionError
from .figures import Figure
from .machine import Machine
from .policy import Lineup, PolicyLike
from .traces import Trace, TraceLike

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["Measure", "Options", "Row", "Size", "Study", "compare", "replay"]

Row: TypeAlias = dict[str, Any]
"""Values by the name of their column. `pandas.DataFrame` takes a list of rows."""

Size: TypeAlias = int | str
"""A number of slots in one pool, or a text as for `hotseat compare --sizes`: "25%", "2200MiB", "96-384+96"."""

Measure: TypeAlias = Literal["fetches", "misses", "ram_reads", "ram_misses", "disk_reads", "time"]
"""What decides who wins. The default is predicted time if a machine was given, and otherwise fetches, or among RAM's
policies disk reads."""


class Options(TypedDict, total=False):
    """The keyword arguments of `compare` and `replay`, which `compare` explains."""

    ram_sizes: Size | Iterable[Size] | None
    ram_policies: PolicyLike | Iterable[PolicyLike] | None
    warmup: int
    reset_per_request: bool
    upload_mib: float | Literal["auto", "unlimited"] | None
    on_miss: str | None
    profile: TraceLike | None
    batch: int | None
    machine: Machine | str | None
    token_mib: float | None
    timed_modes: Literal["all", "asked"]
    threads: int
    progress: Callable[[int, int], object] | None


class Study:
    """The results of `compare`. Printing it gives `table()`, and a notebook shows the same."""

    def __init__(self, native: _native.Studies) -> None:
        self._native = native

    def rows(self, by: Literal["layer", "request", "time"] | None = None) -> list[Row]:
        """A row for each trace, policy and size, as `hotseat compare -o json` prints them.

        With `by`, there is one for each layer, request or stretch of time of each of those.
        """
        return _rows(self._native.rows(by))

    def ranking(self, rank_by: Measure | None = None) -> list[Row]:
        """A row for each policy at each size, the best policy first: `rank`, `policy`, `size`, `measure`, `unit`, and
        `value` with the `low` and `high` ends of its 95% interval. Several traces are averaged."""
        return _rows(self._native.ranking(rank_by))

    def winners(self, rank_by: Measure | None = None) -> list[Row]:
        """A row for each size: the `winner`, the `next`, the `lead` with its paired interval, and a `verdict` on
        whether that tells them apart. With several traces, the rows across them come first and have no `trace`."""
        return _rows(self._native.winners(rank_by))

    def table(self, rank_by: Measure | None = None) -> str:
        """The answer and the tables with intervals, as the Markdown that `hotseat compare` prints."""
        return self._native.markdown(rank_by)

    def report(self, *, rank_by: Measure | None = None, draw: PolicyLike | Iterable[PolicyLike] | None = None) -> str:
        """One self-contained page of HTML with every table and figure. `draw` is as for `figures`."""
        return self._native.html(rank_by, _drawn(draw))

    def save_report(
        self,
        path: str | os.PathLike[str],
        *,
        rank_by: Measure | None = None,
        draw: PolicyLike | Iterable[PolicyLike] | None = None,
    ) -> None:
        """Writes `report` to a file."""
        Path(path).write_bytes(self.report(rank_by=rank_by, draw=draw).encode())

    def figures(
        self,
        *,
        width: str = "page",
        rank_by: Measure | None = None,
        draw: PolicyLike | Iterable[PolicyLike] | None = None,
    ) -> dict[str, Figure]:
        """Every figure by its name, which is that of its file under `hotseat compare --plots`.

        Args:
            width: "column", "page", or a length such as "8.5cm". The text has the same size at any width.
            rank_by: What decides who wins.
            draw: The policies to draw, or "all". By default they are a few, if the study has many.
        """
        figures = {}
        for drawn in self._native.figures(rank_by, _drawn(draw), width):
            name = drawn["name"]
            figures[name] = Figure(name, drawn["title"], drawn["svg"], _rows(drawn["json"]), drawn["csv"])
        return figures

    def figure(
        self,
        name: str | None = None,
        *,
        width: str = "page",
        rank_by: Measure | None = None,
        draw: PolicyLike | Iterable[PolicyLike] | None = None,
    ) -> Figure:
        """One of the `figures`. The default is the one that shows who wins at each size."""
        figures = self.figures(width=width, rank_by=rank_by, draw=draw)
        if name is None:
            return next(iter(figures.values()))
        figure = figures.get(name.replace("_", "-"))
        if figure is None:
            raise OptionError(f"there is no figure {name!r}; choose from {', '.join(figures)}")
        return figure

    def __str__(self) -> str:
        return self.table()

    __repr__ = __str__

    def _repr_markdown_(self) -> str:
        # The names of traces, models and policies must not be taken for markup or for mathematics.
        return re.sub(r"[<>&\[\]*_`$]", r"\\\g<0>", self.table())


def compare(
    traces: TraceLike | Iterable[TraceLike],
    policies: PolicyLike | Iterable[PolicyLike] | None = None,
    sizes: Size | Iterable[Size] | None = None,
    **options: "Unpack[Options]",
) -> Study:
    """Replays every trace under every policy at every size, as `hotseat compare` does.

    Built-in policies run on threads of their own, without the GIL. Python classes run beside them on the calling
    thread, and an exception in one stops the sweep. So does Ctrl-C.

    >>> cycle = Trace([[[0]], [[1]], [[2]], [[0]], [[1]]])
    >>> [row["misses"] for row in compare(cycle, ["lru", "belady"], [2, 3]).rows()]
    [5, 3, 3, 3]

    Args:
        traces: A trace or its path, or several.
        policies: Names such as "lru" or "slru:protected=0.2/0.8", and subclasses of `Policy`. The default is every
            built-in policy that the trace has the inputs for.
        sizes: Numbers of slots, or texts such as "25%", "2200MiB" and "5-40*2%". The default is from 10% to 75%.
        ram_sizes: Sizes of a RAM cache below the device's, or "recorded". What neither holds is read from disk, and
            rows gain `disk_reads`. For a trace without a device cache, leave `policies` and `sizes` out.
        ram_policies: RAM's policies, as for `policies`. The default is all of them, but below a device cache or with
            `policies` the run's own, or else RAM's default.
        warmup: Decode steps at the start that fill the cache, but are not counted.
        reset_per_request: Whether to empty the cache, and start the policy afresh, at each request.
        upload_mib: The allowance: background uploads for each decoded token, paced over its layers. It may also be
            "unlimited", or with a `machine` "auto" for what the clock chooses. The default is what the trace recorded.
        on_miss: "cpu", "upload" or "split:SHARE". The default is what the trace recorded, or else "cpu".
        profile: An earlier trace, whose frequencies the policies may start from.
        batch: Replay the requests so many at a time.
        machine: A `Machine` or a preset's name. Without one, speeds are predicted for "desktop", but decide no rank.
        token_mib: The size of one token's experts, for the clock, in place of the trace's own.
        timed_modes: "all", the default, predicts a speed for each miss mode, which can take three replays in place of
            one. "asked" predicts only that of `on_miss`.
        threads: How many built-in policies replay at once. The default, 0, is one for each core.
        progress: Called now and then with the steps replayed and the steps in all, of the trace in hand.

    Raises:
        OptionError: If a size or an option is malformed, or does not suit a trace.
        PolicyError: If a policy is unknown, or needs an input that a trace lacks.
    """
    return _compare(traces, policies, sizes, options)


def replay(trace: TraceLike, policy: PolicyLike, size: Size, **options: "Unpack[Options]") -> Row:
    """The row of one policy at one size. The options are those of `compare`.

    >>> replay(Trace([[[0]], [[1]], [[2]], [[0]], [[1]]]), "belady", 2)["misses"]
    3
    """
    rows = _compare([trace], [policy], [size], options).rows()
    if len(rows) > 1:
        raise OptionError(f"that makes {len(rows)} replays; `compare` runs a sweep")
    return rows[0]


def _compare(traces: Any, policies: Any, sizes: Any, options: Options) -> Study:
    """`compare`, one call further down, so that the warnings of `replay` too point at their caller."""
    ram_policies = options.get("ram_policies")
    of_device = [] if policies is None else _listed("policies", policies)
    of_ram = [] if ram_policies is None else _listed("ram_policies", ram_policies)
    lineup = Lineup.of(of_device + of_ram)
    checked = _checked(options)
    checked["ram_policies"] = ",".join(lineup.specifications[len(of_device) :]) if of_ram else None
    checked["ram_sizes"] = _spelt_sizes("ram_sizes", options.get("ram_sizes"))
    sweep = _native.Sweep(
        ",".join(lineup.specifications[: len(of_device)]) if of_device else None,
        lineup.classes,
        _spelt_sizes("sizes", sizes),
        checked,
    )
    batch = options.get("batch")
    if batch is not None:
        batch = _checks.whole("batch", batch, 1)

    studies = []
    for trace in map(_opened, _listed("traces", traces)):
        if batch is not None:
            trace = trace.batched(batch)
        study = sweep.run(trace._native, trace.name, options.get("progress"))
        for warning in study.warnings:
            warnings.warn(f"{trace.name}: {warning}", HotseatWarning, stacklevel=3)
        studies.append(study)
    return Study(_native.Studies(studies))


def _checked(options: Options) -> dict[str, object]:
    """The options as the native module reads them, with their defaults."""
    unknown = sorted(options.keys() - Options.__optional_keys__)
    if unknown:
        raise TypeError(f"there is no option `{unknown[0]}`; there are {', '.join(Options.__annotations__)}")
    upload_mib = options.get("upload_mib")
    if not (upload_mib is None or isinstance(upload_mib, str)):
        upload_mib = _checks.real("upload_mib", upload_mib, 0, 1e9)
    machine = options.get("machine")
    if not (machine is None or isinstance(machine, Machine)):
        machine = Machine(machine)
    profile = options.get("profile")
    token_mib = options.get("token_mib")
    timed_modes = options.get("timed_modes", "all")
    if timed_modes not in ("all", "asked"):
        raise OptionError(f'`timed_modes` takes "all" or "asked", not {timed_modes!r}')
    return {
        "warmup": _checks.whole("warmup", options.get("warmup", 0), 0),
        "reset_per_request": bool(options.get("reset_per_request")),
        "upload_mib": upload_mib,
        "on_miss": options.get("on_miss"),
        "profile": None if profile is None else _opened(profile)._native,
        "machine": machine,
        "token_mib": None if token_mib is None else _checks.real("token_mib", token_mib, 0, 1e9),
        "predicts_all_modes": timed_modes == "all",
        "threads": _checks.whole("threads", options.get("threads", 0), 0, 4096),
    }


def _listed(name: str, given: Any) -> list[Any]:
    """One thing or several, but not none."""
    items = _checks.listed(given)
    if not items:
        raise OptionError(f"`{name}` is empty")
    return items


def _opened(trace: TraceLike) -> Trace:
    if not isinstance(trace, Trace | str | os.PathLike):
        raise TypeError(f"give a Trace or a path, not a {type(trace).__name__}; hotseat.Trace makes one of arrays")
    return trace if isinstance(trace, Trace) else Trace.read(trace)


def _spelt_sizes(name: str, sizes: object) -> str | None:
    return None if sizes is None else ",".join(map(_spelt_size, _listed(name, sizes)))


def _spelt_size(size: object) -> str:
    if isinstance(size, str | numbers.Integral):
        return str(size)
    raise OptionError(f'a size is a whole number of slots, or a text such as "25%" or "2200MiB", not {size!r}')


def _drawn(draw: PolicyLike | Iterable[PolicyLike] | None) -> str | None:
    return None if draw is None else ",".join(Lineup.of(_listed("draw", draw)).specifications)


def _rows(text: str) -> list[Row]:
    rows: list[Row] = json.loads(text)
    return rows
