"""Compile each model's loop for an H100, and list what one iteration launches and moves.

This needs no GPU, because nothing runs. It needs the `cuda` extra, on Python 3.12 or later.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

import jax
import numpy as np
from jax.experimental import topologies

import jaxem
from benchmarks.harness import print_table
from benchmarks.hlo import Program
from jaxem import Data, HiddenMarkov, Mixture
from jaxem.core import loop
from jaxem.core.precision import use_highest_matmul_precision
from jaxem.core.types import PyTree
from jaxem.fitting import rounds
from jaxem.fitting.options import FitOptions
from jaxem.fitting.plan import make_plan
from jaxem.fitting.preprocessing import standardize_datasets
from jaxem.fitting.tasks import make_tasks
from jaxem.fusion.problem import call_e_step
from jaxem.inputs.parsing import parse_data
from jaxem.runtime import device_profile
from jaxem.runtime.fused_programs import find_program

# The published limits of an H100 SXM, as XLA's GpuTargetConfigProto.
H100_LIMITS = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "shared_memory_per_core": 228 * 1024,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "l2_cache_size": 50 * 2**20,
    "memory_bandwidth": 3352 * 10**9,
    "device_memory_size": 79 * 2**30,
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
}
H100_TARGET = (
    'platform_name: "CUDA" dnn_version_info { major: 9 } gpu_device_info { '
    + " ".join(f"{name}: {value}" for name, value in H100_LIMITS.items())
    + " }"
)


class Workload(NamedTuple):
    """`shape` is (datasets, rows, columns). `arrays` gives the number of columns of others."""

    model: jaxem.Model
    shape: tuple[int, int, int]
    arrays: tuple[tuple[str, int], ...] = ()
    has_missing: bool = False

    def make_data(self) -> Data:
        """Return arrays that take no memory. Only their shapes, and any NaN, affect a program."""
        values = np.broadcast_to(np.nan if self.has_missing else 0.0, self.shape)
        arrays = {name: np.zeros((1, self.shape[1], size)) for name, size in self.arrays}
        if self.model.unit == "group":
            arrays["groups"] = np.arange(self.shape[1])[None] // 16
        return Data(values, **arrays)


SMALL, CHAIN = (10_000, 512), HiddenMarkov(jaxem.Gaussian("diag"), 3)
COVARIATES = (("covariates", 3),)
WORKLOADS = {
    "Gaussian mixture": Workload(jaxem.GaussianMixture(3), (100_000, 512, 2)),
    "the same, missing cells": Workload(jaxem.GaussianMixture(3), (*SMALL, 2), has_missing=True),
    "the same, 5 columns": Workload(jaxem.GaussianMixture(3), (*SMALL, 5)),
    "the same, diagonal": Workload(jaxem.GaussianMixture(3, "diag"), (*SMALL, 8)),
    "the same, 8 components": Workload(jaxem.GaussianMixture(8), (*SMALL, 8)),
    "Student's t mixture": Workload(Mixture(jaxem.StudentT(), 3), (*SMALL, 2)),
    "Gamma and uniform mixture": Workload(Mixture([jaxem.Gamma(), jaxem.Uniform()]), (*SMALL, 1)),
    "zero-inflated Poisson": Workload(Mixture([jaxem.PointMass(0), jaxem.Poisson()]), (*SMALL, 1)),
    "negative binomial mixture": Workload(Mixture(jaxem.NegativeBinomial(), 2), (*SMALL, 1)),
    "binomial mixture": Workload(Mixture(jaxem.Binomial(), 2), (*SMALL, 1), (("trials", 1),)),
    "latent classes": Workload(Mixture(jaxem.Categorical(2), 3), (*SMALL, 6)),
    "regression mixture": Workload(Mixture(jaxem.Regression(), 2), (*SMALL, 1), COVARIATES),
    "factor analysis": Workload(jaxem.FactorAnalysis(2), (*SMALL, 6)),
    "mixture proportions": Workload(jaxem.MixtureProportions(), (*SMALL, 4)),
    "coin": Workload(jaxem.Coin(), (*SMALL, 1)),
    "exponential family": Workload(
        jaxem.ExponentialFamily(jax.nn.softplus, 0.0, psi=lambda theta, row: theta * row[0]),
        (*SMALL, 1),
    ),
    "grouped multinomial": Workload(
        jaxem.GroupedMultinomial([0, 0, 1], [0.5, 0.5, 1], [[1, 0], [1, 0], [0, 1]]),
        (10_000, 1, 2),
    ),
    "hidden Markov": Workload(CHAIN, (20_480, 500, 1)),
    "the same, longer": Workload(CHAIN, (2_048, 10_000, 1)),
    "state space, 2 states": Workload(jaxem.LinearGaussianSSM(2), (10_000, 200, 3)),
    "linear mixed model": Workload(jaxem.LinearMixedModel(), (*SMALL, 1), COVARIATES),
}


def compile_loop(workload: Workload, kernel: str, device: jax.Device) -> jax.stages.Compiled | None:
    """Compile a round of the default fit's first stage, or return None if it has no such kernel."""
    batch = parse_data(workload.model, workload.make_data(), batched=True)
    plan = make_plan(workload.model, batch, FitOptions(restarts=1))
    (task,), (model, settings, _) = make_tasks(plan, 1, 1), plan.stages[0]
    template = batch.make_template(task.bucket.row_count, task.bucket.static_fields)

    def make_inputs(dataset: Data) -> PyTree:
        def repeat(array: jax.Array) -> jax.Array:
            return jax.numpy.broadcast_to(array, (task.tile_size, *array.shape))

        tile, resolution = jax.tree.map(repeat, (dataset, jax.numpy.zeros(())))
        data, units, totals = standardize_datasets(model, tile, resolution)
        state = jax.tree.map(
            repeat, loop.initialize_state(jax.numpy.zeros(plan.layout.size), settings)
        )
        return data, units.replace(objective_offset=totals.log_jacobian), state

    tile, units, state = jax.eval_shape(make_inputs, template)
    arguments = rounds.RoundArguments(model, plan.layout, settings, np.int32(10))
    function, inputs = partial(rounds.run_round, history_length=0), (arguments, tile, units, state)
    if kernel == "auto":
        if not (program := find_program(call_e_step, model, plan.layout, tile, "auto")):
            return None
        packed = jax.eval_shape(rounds.pack_tile, program, model, tile, np.arange(task.tile_size))
        row_count = task.bucket.row_count
        function = partial(rounds.run_fused_round, row_count=row_count, history_length=0)
        inputs = (arguments, program, *packed, units, state)
    sharding = jax.sharding.SingleDeviceSharding(device)
    lowered = jax.jit(use_highest_matmul_precision(function), in_shardings=sharding).lower(
        *jax.eval_shape(lambda x: x, inputs)
    )
    return lowered.compile({"xla_gpu_autotune_level": 0})  # autotuning would run kernels


def describe_loop(compiled: jax.stages.Compiled | None) -> list[str]:
    if compiled is None:
        return ["not fused", "", ""]
    launches, byte_count = Program(compiled.as_text()).measure_iteration()
    temporary_bytes = compiled.memory_analysis().temp_size_in_bytes
    return [f"{launches:,}", f"{byte_count / 1e9:,.2f}", f"{temporary_bytes / 1e9:.2f}"]


def iterate_rows(names: list[str]) -> Iterator[list[str]]:
    target = topologies.get_topology_desc(
        "H100", "cuda", target_config=H100_TARGET, topology="1x1x1"
    )
    for name in names:
        workload = WORKLOADS[name]
        fused, plain = (compile_loop(workload, x, target.devices[0]) for x in ("auto", "xla"))
        shape = " × ".join(f"{size:,}" for size in workload.shape)
        yield [name, shape, *describe_loop(fused), *describe_loop(plain)]


def main(*names: str) -> None:
    jax.config.update("jax_platforms", "cpu")
    profile = device_profile.make_gpu_profile(60 * 2**30, has_fused_kernels=True)
    print(f"Compiled for an H100 by jax {jax.__version__}, in float64")
    header = ["launches", "GB moved", "GB temporary"]
    with jax.enable_x64(True), patch.object(device_profile, "CPU_PROFILE", profile):
        print_table(
            ["model", "datasets × rows × columns", *header, *(f"{x}, XLA" for x in header)],
            iterate_rows(list(names or WORKLOADS)),
        )
