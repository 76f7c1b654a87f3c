"""Timing, process isolation and output helpers that all benchmarks share."""

from __future__ import annotations

import multiprocessing
import os
import platform
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

if TYPE_CHECKING:
    from matplotlib.figure import Figure

T = TypeVar("T")

CORE_COUNT = (
    len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
)


class Timing(NamedTuple, Generic[T]):
    """The duration of the first call, the shortest later call, and the last return value."""

    cold_seconds: float
    warm_seconds: float
    result: T


def time_calls(
    function: Callable[[], T], min_seconds: float = 4, is_warm: bool = False
) -> Timing[T]:
    """Time one cold call, then at least one warm call, until warm calls total `min_seconds`.

    If the function `is_warm`, because it is already compiled, there is no cold call.
    """
    durations = [float("nan")] * is_warm
    while len(durations) < 2 or sum(durations[1:]) < min_seconds:
        start_time = time.perf_counter()
        result = function()
        durations.append(time.perf_counter() - start_time)
    return Timing(durations[0], min(durations[1:]), result)


def run_in_subprocess(function: Callable[..., T], *arguments: object) -> T:
    """Call `function` in a new process, which isolates each library's global settings."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function, *arguments).result()


def _get_device_kind() -> str:
    import jax

    return jax.devices()[0].device_kind


def describe_environment(*packages: str) -> str:
    """Return the processor, the JAX device, and the versions of jax and `packages`."""
    processor = platform.processor()
    if (cpuinfo := Path("/proc/cpuinfo")).exists():
        lines = [line for line in cpuinfo.read_text().splitlines() if line.startswith("model name")]
        processor = lines[0].split(": ")[1] if lines else processor
    versions = ", ".join(f"{name} {version(name)}" for name in ("jax", *packages))
    device_kind = run_in_subprocess(_get_device_kind)
    return f"{processor}, {CORE_COUNT} cores; JAX on {device_kind}; {versions}"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Print a Markdown table, flushing after each row, and return its text."""
    lines = [f"| {' | '.join(header)} |\n|{' --- |' * len(header)}"]
    print(f"\n{lines[0]}", flush=True)
    for row in rows:
        lines.append(f"| {' | '.join(map(str, row))} |")
        print(lines[-1], flush=True)
    return "\n".join(lines)


def save_figure(figure: Figure, name: str) -> None:
    """Write `figure` to docs/figures/`name`.png."""
    path = Path(__file__).parents[1] / "docs" / "figures" / f"{name}.png"
    figure.savefig(path, dpi=110, bbox_inches="tight")
    print(f"wrote docs/figures/{path.name}")
