"""Run the GPU tests, time jaxem against its baselines, and write the table of docs/benchmarks.md.

Without a GPU, a small batch runs as a smoke test, and nothing is written.
"""

import os
import re
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np

import jaxem
from benchmarks import mixture_implementations as implementations
from benchmarks import sequence_baselines, sequences
from benchmarks.harness import (
    CORE_COUNT,
    Timing,
    describe_environment,
    print_table,
    run_in_subprocess,
    time_calls,
)
from benchmarks.mixture_implementations import STEP_COUNT
from jaxem.datasets import make_batch

ROOT = Path(__file__).parents[1]
TABLE_PATTERN = re.compile(r"(<!-- GPU table -->\n).*?(<!-- end of GPU table -->)", re.DOTALL)
HEADER = ["workload", "data", "baseline", "jaxem / baseline, ms", "speedup", "note"]
QUICK_TESTS = ["tests/test_fused_kernels.py", "tests/test_device_path.py"]
ROW_COUNT, COMPARED_DATASET_COUNT = 512, 5000


class Timings(NamedTuple):
    """With the data already on the device, and from NumPy."""

    resident: Timing[np.ndarray]
    from_numpy: Timing[np.ndarray]


def get_backend() -> str:
    import jax

    return jax.default_backend()


def run_tests(paths: list[str]) -> None:
    """Run these tests in several processes, with no plugin. Most of their time is compilation."""
    command = [sys.executable, "-m", "pytest", "--noconftest", "-o", "addopts=", "-q"]
    listing = subprocess.check_output([*command, "--collect-only", *paths], cwd=ROOT, text=True)
    tests = [line for line in listing.splitlines() if line.startswith("tests/")]
    environment, count = (
        os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
        min(CORE_COUNT, 16),
    )
    processes = [
        subprocess.Popen([*command, "--tb=short", *tests[i::count]], cwd=ROOT, env=environment)
        for i in range(count)
    ]
    if any([process.wait() for process in processes]):
        sys.exit("The GPU tests failed.")


def measure_bandwidth() -> float:
    """Return the bytes per second of a kernel that reads and writes 1 GiB."""
    import jax

    x, double = jax.numpy.ones(2**28, "float32"), jax.jit(lambda x: 2 * x)
    return 2**31 / time_calls(lambda: double(x).block_until_ready().shape, 0.5).warm_seconds


def time_upload(path: Path) -> float:
    import jax

    values = np.load(path)
    with jax.enable_x64(True):
        return time_calls(lambda: jax.device_put(values).block_until_ready().shape, 1).warm_seconds


def time_jaxem(model: jaxem.Model, path: Path, options: dict[str, object]) -> Timings:
    """The results are log-likelihoods. They are NumPy arrays in both cases."""
    import jax

    warnings.simplefilter("ignore", jaxem.ConvergenceWarning)
    warnings.simplefilter("error", jaxem.KernelWarning)
    values = np.load(path).astype(options.get("dtype", float))
    with jax.enable_x64(True):
        resident = jax.device_put(values)

    def run_fit(data: np.ndarray | jax.Array) -> np.ndarray:
        return jaxem.fit_batch(model, data, **options).log_likelihood[:COMPARED_DATASET_COUNT]

    return Timings(*(time_calls(partial(run_fit, x), 1) for x in (resident, values)))


def time_baseline(
    function: Callable[..., Timing], path: Path, dtype: str, from_numpy: tuple[bool, ...]
) -> list[Timing]:
    implementations.VECTOR_WIDTHS, implementations.MIN_TIMING_SECONDS = (256,), 1
    implementations.MAX_SCORED_DATASETS = COMPARED_DATASET_COUNT
    values = np.load(path).astype(dtype)
    return [function(values, from_numpy=flag) for flag in from_numpy]


def format_rows(
    workload: str, name: str, timings: Timings, baselines: list[Timing], notes: list[str]
) -> Iterator[list[str]]:
    for data, timing, baseline, note in zip(
        ("device", "NumPy"), timings, baselines, notes, strict=False
    ):
        milliseconds = f"{timing.warm_seconds * 1e3:,.1f} / {baseline.warm_seconds * 1e3:,.0f}"
        speedup = f"**{baseline.warm_seconds / timing.warm_seconds:.1f}x**"
        yield [workload, data, name, milliseconds, speedup, note]


def assert_agreement(name: str, actual: np.ndarray, expected: np.ndarray, tolerance: float) -> None:
    difference = np.median(np.nan_to_num(abs(actual - expected), nan=np.inf))
    assert difference < ROW_COUNT * tolerance, f"{name} differs from jaxem by {difference:.1e} nats"


def compare_mixtures(count: int, path: Path, libraries: list[str]) -> Iterator[list[str]]:
    values, _, init = make_batch(count, ROW_COUNT, 2, 3)
    np.save(path, values)
    model, bandwidth = jaxem.GaussianMixture(3), run_in_subprocess(measure_bandwidth)
    for dtype, tolerance in (("float64", 1e-9), ("float32", 1e-3)):
        options = {"init": init, "dtype": dtype, **sequences.PLAIN_EM_OPTIONS}
        timings = run_in_subprocess(time_jaxem, model, path, options)
        # Each E step must read two values and a weight for each row.
        byte_count = count * ROW_COUNT * 3 * np.dtype(dtype).itemsize * (STEP_COUNT + 1)
        share = byte_count / timings.resident.warm_seconds / bandwidth
        cold_seconds = timings.resident.cold_seconds
        notes = [
            f"{share:.0%} of {bandwidth / 1e12:.1f} TB/s; first call {cold_seconds:.0f} s",
            "",
        ]
        if dtype == "float64":
            notes[1] = f"the upload alone takes {run_in_subprocess(time_upload, path) * 1e3:.0f} ms"
        baselines = {"textbook": implementations.time_textbook_steps}
        if "torch" in libraries:
            baselines["PyTorch"] = implementations.time_torch_steps
        if "gmmx" in libraries and dtype == "float32":
            baselines["gmmx"] = implementations.time_gmmx_steps
        workload = f"{count:,} mixtures, {STEP_COUNT} steps, {dtype}"
        for name, function in baselines.items():
            results = run_in_subprocess(
                time_baseline, partial(function, init=init), path, dtype, (False, True)
            )
            assert_agreement(name, results[0].result, timings.resident.result, tolerance)
            yield from format_rows(workload, name, timings, results, notes)
            notes = ["", ""]
        if dtype == "float64":
            plain = run_in_subprocess(time_jaxem, model, path, options | {"kernel": "xla"})
            assert_agreement("xla", plain.resident.result, timings.resident.result, tolerance)
            yield from format_rows(workload, '`kernel="xla"`', timings, [plain.resident], notes)

    timings = run_in_subprocess(time_jaxem, model, path, {"init": init})
    converge = partial(implementations.time_textbook_steps, init=init, tol=1e-7, max_steps=5000)
    results = run_in_subprocess(time_baseline, converge, path, "float64", (False,))
    difference = np.nanmedian(timings.resident.result - results[0].result)
    assert abs(difference) < 1e-4
    workload = f"{count:,} mixtures to convergence, float64"
    yield from format_rows(
        workload, "textbook", timings, results, [f"median Δ {difference:.0e} nats"]
    )


def score_chains(path: Path, params: dict[str, np.ndarray]) -> np.ndarray:
    fields = {name: x[:COMPARED_DATASET_COUNT] for name, x in params.items()}
    return jaxem.log_likelihood(sequences.HMM, fields, np.load(path)[:COMPARED_DATASET_COUNT])


def compare_chains(count: int, path: Path, libraries: list[str]) -> Iterator[list[str]]:
    model, init = sequences.HMM, sequences.HMM_PARAMS
    np.save(path, run_in_subprocess(sequences.simulate_batch, model, init, count, 500))
    options, workload = (
        {"init": init, **sequences.PLAIN_EM_OPTIONS},
        f"{count:,} chains, {STEP_COUNT} steps, float64",
    )
    timings = run_in_subprocess(time_jaxem, model, path, options)
    plain = run_in_subprocess(time_jaxem, model, path, options | {"kernel": "xla"})
    assert_agreement("xla", plain.resident.result, timings.resident.result, 1e-9)
    yield from format_rows(workload, '`kernel="xla"`', timings, [plain.resident], [""])
    if "dynamax" in libraries:
        function = partial(sequence_baselines.time_dynamax_hmm, init=init, step_count=STEP_COUNT)
        results = run_in_subprocess(time_baseline, function, path, "float64", (False, True))
        scores = run_in_subprocess(score_chains, path, results[0].result)
        assert_agreement("dynamax", scores, timings.resident.result, 1e-3)
        yield from format_rows(workload, "dynamax", timings, results, ["", ""])


def main(*parts: str) -> None:
    """`parts` may hold "quick", which needs only JAX, PyTorch and pytest, and "no-tests"."""
    if unknown := set(parts) - {"quick", "no-tests"}:
        sys.exit(f'{unknown} is unknown. Pass "quick", "no-tests", both or neither.')
    has_gpu, is_quick = run_in_subprocess(get_backend) == "gpu", "quick" in parts
    if has_gpu and "no-tests" not in parts:
        run_tests(QUICK_TESTS if is_quick else [*QUICK_TESTS, "tests/test_gpu.py"])
    libraries = [x for x in ["torch", *([] if is_quick else ["gmmx", "dynamax"])] if find_spec(x)]
    print(environment := describe_environment(*libraries))

    def iterate_rows(path: Path, count: int) -> Iterator[list[str]]:
        yield from compare_mixtures(count, path, libraries)
        yield from compare_chains(count // 5, path, libraries)

    with tempfile.TemporaryDirectory() as directory:
        rows = iterate_rows(Path(directory) / "values.npy", 100_000 if has_gpu else 200)
        table = print_table(HEADER, rows)
    if has_gpu:
        path, text = ROOT / "docs" / "benchmarks.md", f"Measured on: {environment}.\n\n{table}\n"
        path.write_text(
            TABLE_PATTERN.sub(lambda match: match[1] + text + match[2], path.read_text())
        )
