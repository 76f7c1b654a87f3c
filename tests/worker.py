"""Test functions that run in a subprocess: python -m tests.worker FUNCTION_NAME ARGUMENT..."""

import os
import sys

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxem
from jaxem.fitting import rounds, sharded_source
from tests.cases import CASES
from tests.helpers import TWO_COMPONENT_GMM, assert_same_fit, make_em_options

X = jaxem.datasets.faithful()[:271]
RAGGED_BATCH = [X[: 100 + 7 * i] for i in range(11)]
LARGE_BATCH = jaxem.datasets.make_batch(4096, 200, 2, 2).values


def check_virtual_devices():
    jax.config.update("jax_num_cpu_devices", 4)
    used_devices = set()
    lowered_programs = []
    advance = rounds.round_kernel
    advance_shards = sharded_source.sharded_round_kernel

    def record_devices(*arguments):
        result = advance(*arguments)
        used_devices.update(result[0].point.devices())
        return result

    def record_program(*arguments):
        if not lowered_programs:
            lowered_programs.append(advance_shards.optimized.lower(*arguments).as_text())
        return advance_shards(*arguments)

    rounds.round_kernel = record_devices
    sharded_source.sharded_round_kernel = record_program
    assert_same_fit(
        jaxem.fit_batch(TWO_COMPONENT_GMM, RAGGED_BATCH, devices="all", **make_em_options(9)),
        jaxem.fit_batch(TWO_COMPONENT_GMM, RAGGED_BATCH, **make_em_options(9)),
    )
    assert used_devices == set(jax.devices())

    incomplete = np.random.default_rng(0).normal(size=(4, 50, 2))
    model = jaxem.Gaussian()
    incomplete[incomplete > 1] = np.nan
    params = model.Params(np.zeros(2), np.eye(2))
    partition_spec = jax.P("datasets")
    batched_log_likelihood = jax.vmap(lambda x: jaxem.core.log_likelihood(model, params, x))
    mesh = jax.sharding.Mesh(jax.devices(), "datasets")
    sharded_log_likelihood = jax.jit(
        jax.shard_map(
            batched_log_likelihood, mesh=mesh, in_specs=partition_spec, out_specs=partition_spec
        )
    )
    expected = -np.nansum(incomplete**2 + np.log(2 * np.pi), (1, 2)) / 2
    assert_allclose(sharded_log_likelihood(incomplete), expected, 1e-5)

    unsharded_fit = jaxem.fit(TWO_COMPONENT_GMM, X, devices=None, history=True, prior="weak")
    sharded_fit = jaxem.fit(TWO_COMPONENT_GMM, X, devices="all", history=True, prior="weak")
    assert_same_fit(sharded_fit, unsharded_fit, 1e-7)
    assert_allclose(sharded_fit.history.q, unsharded_fit.history.q)
    # One all_reduce per step and one before the loop.
    assert lowered_programs[0].count("stablehlo.all_reduce") == 2
    for name in ("linear mixed model", "hidden markov"):
        assert_same_fit(
            *(
                jaxem.fit(*CASES[name], devices=devices, **make_em_options(9))
                for devices in (jax.devices()[1:], None)
            )
        )


def initialize_distributed(port, process_id):
    address = f"127.0.0.1:{port}"
    options = {"coordinator_bind_address": address, "cluster_detection_method": "deactivate"}
    jax.distributed.initialize(address, 2, int(process_id), heartbeat_timeout_seconds=10, **options)
    return np.split(X, [100])[int(process_id)].copy()


def check_two_processes(port, process_id):
    local_data = initialize_distributed(port, process_id)
    assert_same_fit(
        jaxem.fit(TWO_COMPONENT_GMM, local_data, devices="all", **make_em_options(9)),
        jaxem.fit(TWO_COMPONENT_GMM, X, **make_em_options(9)),
    )
    local_datasets = RAGGED_BATCH[int(process_id) :: 2]
    fits = jaxem.fit_batch(TWO_COMPONENT_GMM, local_datasets, devices="all")
    assert fits.converged.tolist() == [True] * len(local_datasets)
    local_data[3] *= np.inf if process_id == "1" else 1
    with pytest.raises(ValueError, match="row 3" if process_id == "1" else "process 1"):
        jaxem.fit(TWO_COMPONENT_GMM, local_data, devices="all")


def fit_with_exiting_process(port, process_id):
    local_data = initialize_distributed(port, process_id)
    advance_shards = sharded_source.sharded_round_kernel

    def advance_or_exit(round_arguments, shards, units, state, *arguments):
        if process_id == "1" and state.n_steps[0] > 0:
            os._exit(0)
        print(f"round after {state.n_steps[0]} steps", flush=True)
        return advance_shards(round_arguments, shards, units, state, *arguments)

    sharded_source.sharded_round_kernel = advance_or_exit
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="Gloo all-reduce failed"):
        jaxem.fit(TWO_COMPONENT_GMM, local_data, devices="all", **make_em_options(1000))
    print("fit raised the collective's error", flush=True)
    os._exit(0)  # a normal exit would wait for the other process


def fit_until_killed(checkpoint_directory):
    from jaxem.fitting.checkpoint import Checkpoint

    store = Checkpoint.store

    def store_and_kill_process(self, *results):
        store(self, *results)
        if len(os.listdir(checkpoint_directory)) > 2:
            os.kill(os.getpid(), 9)

    Checkpoint.store = store_and_kill_process
    jaxem.fit_batch(TWO_COMPONENT_GMM, LARGE_BATCH, checkpoint=checkpoint_directory)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
