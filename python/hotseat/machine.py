"""The machines that the clock predicts for."""

import json
import os
from dataclasses import KW_ONLY, dataclass, fields
from pathlib import Path
from typing import Any

from . import _checks, _native

__all__ = ["Machine"]


@dataclass(frozen=True)
class Machine:
    """A preset, with any of its figures overruled. The fields are the options of `hotseat compare`.

    >>> print(Machine("laptop", link_gbs=6.8))
    link 6.8, CPU 35 and GPU 200 GB/s, rest 15 ms, RAM 42 GB/s
    """

    preset: str = "desktop"
    """One of `Machine.presets()`. Their figures are round numbers, and no measurements."""
    _: KW_ONLY
    link_gbs: float | None = None
    """The link's bandwidth in GB/s."""
    cpu_gbs: float | None = None
    """The rate at which the CPU computes experts."""
    gpu_gbs: float | None = None
    """The rate at which the GPU computes experts."""
    ram_gbs: float | None = None
    """What the CPU and the link can read from RAM together. The default is 1.2 times the CPU's rate."""
    rest_ms: float | None = None
    """The time for all of a token but its routed experts."""
    overlapped_ms: float = 0.0
    """The part of that time in which the CPU can already compute: that of the shared experts."""
    logits_ms: float = 0.0
    """The part of the rest that comes after the last layer."""
    further_token_ms: float = 0.0
    """What each token after the first adds to the rest in a step of several."""
    cpu_overhead_us: float = 0.0
    """What the CPU needs to start on a layer's experts, in microseconds."""
    gpu_overhead_us: float = 0.0
    """What the GPU needs to start on a layer's hits, and again on its uploaded misses."""
    upload_overhead_us: float = 0.0
    """What the link needs to start on each piece of an expert, of at most 2 MiB."""
    shared_queue: bool = False
    """Whether uploads go through the queue that the GPU computes from, as with wgpu."""
    disk_gbs: float | None = None
    """The rate at which experts are read from disk, below a RAM cache. The presets assume an NVMe disk of 5 GB/s."""
    disk_latency_us: float | None = None
    """What the disk needs for the first byte of a read. The presets assume 100."""
    read_overhead_us: float | None = None
    """What the CPU needs to ask for each of an expert's three matrices. The presets assume 30."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.name.endswith(("_gbs", "_ms", "_us")) and value is not field.default:
                _checks.real(field.name, value, least=1e-6 if field.name.endswith("_gbs") else 0, most=1e6)
        # Putting it into words checks the preset, and the figures against each other.
        str(self)

    def __str__(self) -> str:
        return _native.describe(self)

    @staticmethod
    def of_plan(path: str | os.PathLike[str]) -> "Machine":
        """The machine that `hotseat plan -o json` has measured and written to a file."""
        figures = json.loads(_native.planned_machine(Path(path).read_text(encoding="utf-8")))
        gpu = figures.pop("gpu")
        disk = figures.pop("disk")
        del figures["version"]
        return Machine("cpu-only" if gpu is None else "desktop", **figures, **(gpu or {}), **(disk or {}))

    @staticmethod
    def presets() -> dict[str, str]:
        """Each preset's name, with its figures in words."""
        return dict(_native.presets())

    def predict(self, *, hit_rate: float, token_mib: float, layers: int = 40, top_k: int = 8) -> dict[str, Any]:
        """Predicted tokens a second in each miss mode for a hit rate, where there is no trace to replay.

        A token uses `token_mib` of experts: `top_k` in each of `layers` layers.
        """
        row: dict[str, Any] = json.loads(
            _native.predict(
                self,
                _checks.real("hit_rate", hit_rate, 0, 1),
                _checks.real("token_mib", token_mib, 0, 1e9),
                _checks.whole("layers", layers, 1, 65535),
                _checks.whole("top_k", top_k, 1, 1024),
            )
        )
        return row
