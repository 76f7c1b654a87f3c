"""Properties of the design that import-linter cannot check."""

import inspect
import re
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxem
from jaxem.analysis.fitted_batch import FittedBatch
from jaxem.core.array_specs import ARRAY_SPECS
from jaxem.fitting.options import FitOptions
from tests.helpers import TWO_COMPONENT_GMM, compute_log_likelihood

ROOT = Path(__file__).parents[1]
PUBLIC_FUNCTIONS = [
    function
    for module in (jaxem, jaxem.core, jaxem.datasets)
    for name in module.__all__
    if inspect.isfunction(function := getattr(module, name))
]


@pytest.mark.parametrize("function", PUBLIC_FUNCTIONS, ids=lambda function: function.__name__)
def test_public_function_has_explicit_typed_signature(function):
    signature = inspect.signature(function)
    assert function.__doc__
    assert signature.return_annotation is not signature.empty
    for parameter in signature.parameters.values():
        assert parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        assert parameter.annotation is not parameter.empty


@pytest.mark.parametrize(
    ("name", "omitted"),
    [
        ("fit", set()),
        ("fit_batch", set()),
        ("fit_groups", set()),
        ("select", set()),
        ("select_batch", set()),
        ("likelihood_ratio_test", set()),
        ("fit_stream", {"devices", "kernel", "checkpoint"}),
        ("bootstrap", {"fixed", "prior"}),
        ("impute", {"fixed", "prior"}),
        ("refit", {"fixed"}),
    ],
)
def test_function_takes_the_options_of_fit_with_their_defaults(name, omitted):
    parameters = inspect.signature(getattr(jaxem, name)).parameters
    expected = {field.name: field.default for field in fields(FitOptions)}
    actual = {name: parameters[name].default for name in expected if name in parameters}
    assert actual == {name: value for name, value in expected.items() if name not in omitted}


def test_array_specs_describe_every_array_of_data():
    assert list(ARRAY_SPECS) == [field.name for field in fields(jaxem.Data) if field.repr]


def test_only_the_device_profile_queries_devices():
    query = re.compile(r"jax\.(local_)?devices\((?!\))|memory_stats|cpu_count|sched_getaffinity")
    paths = {path for path in ROOT.glob("jaxem/**/*.py") if query.search(path.read_text())}
    assert paths == {ROOT / "jaxem" / "runtime" / "device_profile.py"}


def test_only_upload_and_download_transfer_arrays():
    transfer = re.compile(r"device_put|device_get")
    paths = {path for path in ROOT.glob("jaxem/**/*.py") if transfer.search(path.read_text())}
    assert paths == {ROOT / "jaxem" / "inputs" / "transfers.py"}


def test_kernel_config_sets_the_block_size_of_core(faithful, x64):
    params = jax.jit(jaxem.core.init)(TWO_COMPONENT_GMM, jax.random.key(0), faithful)
    expected = compute_log_likelihood(jax.tree.map(np.asarray, params), faithful)
    for config, scan_count in (
        (jaxem.KernelConfig(), 0),
        (jaxem.KernelConfig(max_block_rows=64), 1),
    ):
        data = jaxem.Data(faithful, kernel_config=config)

        def evaluate(params, data=data):
            return jaxem.core.log_likelihood(TWO_COMPONENT_GMM, params, data)

        assert str(jax.make_jaxpr(evaluate)(params)).count("length=5") == scan_count
        assert_allclose(jax.jit(evaluate)(params), expected, 1e-12)


@pytest.mark.parametrize("error_type", [jax.errors.JaxRuntimeError, ValueError])
def test_analysis_retries_with_smaller_tiles_when_device_is_out_of_memory(error_type, rng):
    values, tile_sizes = rng.random((50, 30, 1)).round(), set()
    batch = FittedBatch.from_params(jaxem.Coin(), {"p": 0.5}, values)

    def count_heads(indices, tile, max_tile_size=4):
        tile_sizes.add(len(indices))
        if len(indices) > max_tile_size:
            raise error_type("RESOURCE_EXHAUSTED: Out of memory")
        return (tile.values[..., 0] * tile.weights).sum(1)

    assert_allclose(batch.map_tiles(count_heads), values.sum((1, 2)))
    assert max(tile_sizes) > 4
    with pytest.raises(MemoryError, match="Dataset 0 does not fit"):
        batch.map_tiles(lambda *arguments: count_heads(*arguments, max_tile_size=0))


def test_validation_issue_substitutes_only_its_own_columns():
    names = {"values": ["a", "b"], "covariates": ["dose", "age", "height"]}
    issue = jaxem.ValidationIssue(
        "column $column repeats $other_columns", "covariates", None, (2, 0)
    )
    assert issue.format(names) == "column 'height' repeats 'dose'"
    assert issue.format({}) == "column 2 repeats 0"
    issue = jaxem.ValidationIssue("covariate 1 costs $column", row_index=3, column_indices=(1,))
    assert issue.format(names) == "row 3, column 'b': covariate 1 costs $column"


def test_default_run_includes_every_test_file():
    command = [sys.executable, "-m", "pytest", "--collect-only", "-qq", "-n", "0"]
    output = subprocess.check_output(command, cwd=ROOT, text=True)
    collected = set(re.findall(r"^tests/(\w+\.py): \d+$", output, re.MULTILINE))
    assert collected == {path.name for path in ROOT.glob("tests/test_*.py")}
