"""Every fused kernel equals the plain function: on a GPU, or else in Pallas' interpreter."""

from dataclasses import replace
from functools import partial
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import jaxem
from jaxem.core import hooks
from jaxem.core.params import Layout
from jaxem.core.rows import standardize
from jaxem.fusion import kernel
from jaxem.fusion.graph import NotFusableError
from jaxem.fusion.problem import call_e_step
from jaxem.fusion.program import DATASET_AXIS, FusedProgram
from jaxem.inputs.parameters import infer_layout
from jaxem.inputs.parsing import parse_data
from tests.cases import CASES, FAMILY_CASES, HMM_CASES
from tests.devices import GPU_CONFIG, has_gpu, use_cpu, use_gpu

pytestmark = pytest.mark.gpu

# A family alone is covered by its mixture. Sums over groups have no kernel.
FUSED_CASES = {
    name: case
    for name, case in (CASES | HMM_CASES).items()
    if case[0].unit != "group" and name not in FAMILY_CASES
}
LAUNCH_BLOCKS = kernel.launch_blocks
DEFAULT_CASES = ("full mixture", "hidden markov", "state space with missing values")


@pytest.fixture(autouse=True)
def float64_on_gpu():
    with jax.enable_x64(True), jax.default_matmul_precision("highest"), use_gpu():
        yield


def compile_quickly(function):
    options = {} if has_gpu() else {"xla_backend_optimization_level": 0}
    return jax.jit(function, compiler_options=options)


def get_row(tile):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[2:], x.dtype), tile)


def run_fused(function, model, layout, tile, points):
    program = FusedProgram(function, model, layout, get_row(tile))

    def run_dataset(data, point):
        return program.run(model, point, program.pack_rows(data), len(data.weights))

    return jax.vmap(run_dataset, axis_name=DATASET_AXIS)(tile, points)


def assert_fused_equals_plain(pairs, layout, tile, points):
    """Each of `pairs` is a function and a model."""

    def run_both(function, model, tile, points):
        plain = jax.vmap(lambda data, x: function(model, layout.unflatten(x), data))(tile, points)
        return run_fused(function, model, layout, tile, points), plain

    for function, model in pairs:
        fused, plain = compile_quickly(partial(run_both, function))(model, tile, points)
        assert jax.tree.structure(fused) == jax.tree.structure(plain)
        for actual, expected in zip(jax.tree.leaves(fused), jax.tree.leaves(plain), strict=True):
            assert actual.dtype == expected.dtype and not np.isnan(expected).any()
            assert_allclose(actual, expected, 1e-10, 1e-10)


def make_tile(model, data, dataset_count=3):
    """Return 5 more rows than `data` has, with weights and points that differ by dataset."""
    batch, rng = parse_data(model, data, False), np.random.default_rng(0)
    fields = {"complete": bool(batch.find_complete()[0]), "kernel_config": GPU_CONFIG}
    tile = batch.read_tile(np.zeros(dataset_count, int), int(batch.lengths[0]) + 5, fields)
    shape = tile.weights.shape if model.unit == "row" else (dataset_count, 1)
    tile = replace(tile, weights=tile.weights * rng.uniform(0.5, 2, shape))
    layout = infer_layout(model, batch.make_template())

    def prepare_dataset(data, seed):
        data, _ = standardize(model, data, 0.0)
        return data, layout.flatten(hooks.make_restart(model, jax.random.key(seed), data))

    return layout, *compile_quickly(jax.vmap(prepare_dataset))(tile, np.arange(dataset_count))


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=() if x in DEFAULT_CASES else pytest.mark.slow) for x in FUSED_CASES],
)
def test_fused_e_step_equals_plain_e_step(name):
    model, data = FUSED_CASES[name]
    layout, tile, points = make_tile(model, data)
    variants = [model, hooks.get_fast_variant(model, tile.values.shape[-1])]
    assert_fused_equals_plain([(call_e_step, x) for x in variants if x], layout, tile, points)


@pytest.mark.parametrize(
    "name, methods",
    [
        ("hidden markov", ["predict"]),
        pytest.param("poisson hmm", ["predict", "posterior"], marks=pytest.mark.slow),
        pytest.param("state space", ["posterior", "log_density"], marks=pytest.mark.slow),
    ],
)
def test_fused_results_for_each_step_equal_plain_results(name, methods):
    model, data = FUSED_CASES[name]
    pairs = [(getattr(type(model), method), model) for method in methods]
    assert_fused_equals_plain(pairs, *make_tile(model, data, dataset_count=131))


@pytest.mark.slow
def test_fused_kalman_smoother_handles_several_states():
    model, data = jaxem.LinearGaussianSSM(3), CASES["state space with missing values"][1]
    assert_fused_equals_plain([(call_e_step, model)], *make_tile(model, data))


class Vector(jaxem.Params):
    theta: jaxem.Real


VECTOR_LAYOUT = Layout(Vector, ((3,),))


def sum_assorted_operations(model, params, data):
    """Use the array operations that a custom model may, although no built-in one does."""
    x, theta = data.values * params.theta[None], params.theta
    index = x.argmax(1)
    terms = [
        jnp.cumsum(x[:, ::-1], 1),
        jnp.zeros((len(x), 3)).at[jnp.arange(len(x)), index].add(x[:, 0]),
        jnp.take(theta, index + 1, fill_value=7.0),
        jnp.pad(x, [(0, 0), (1, 2)], constant_values=2.0),
        jnp.split(jnp.clip(x, -0.5, theta[0]), 3, 1)[1],
        jax.nn.sigmoid(x) * jnp.sign(x) + jnp.tanh(x) + x**-2,
        (3 * x).astype(int).astype(float) + (index // 2).astype(float)[:, None],
        jnp.log(x).astype(int).astype(float),  # NaN becomes 0
        jax.lax.cond(theta[1] > 0, jnp.sin, jnp.cos, x),
        x @ jnp.linalg.cholesky(jnp.eye(3) * jnp.log1p(1.0) + jnp.outer(theta, theta)),
        jax.lax.scan(lambda total, row: (total * row + 1, total), x[:, 0], x.T, reverse=True)[1].T,
    ]
    return [jnp.tensordot(data.weights, term, 1) for term in terms]


def test_fused_kernel_supports_the_operations_of_custom_models():
    rng = np.random.default_rng(0)
    tile = jaxem.Data(rng.normal(size=(5, 37, 3)), rng.random((5, 37)))
    pairs = [(sum_assorted_operations, jaxem.Coin())]
    assert_fused_equals_plain(pairs, VECTOR_LAYOUT, tile, rng.normal(size=(5, 3)))


POSITIVE = np.geomspace(1e-12, 1e12, 49)
SIGNED = np.r_[-POSITIVE[:27], 0, POSITIVE[:27]]
SPECIAL_FUNCTIONS = {
    "log1p": (jnp.log1p, np.log1p, np.r_[-1, -POSITIVE[:24], 0, POSITIVE, np.inf], 0),
    "expm1": (jnp.expm1, np.expm1, np.r_[-np.inf, SIGNED], 0),
    "lgamma": (jax.lax.lgamma, special.gammaln, np.r_[-3, -2.5, -0.3, 0, 2, POSITIVE], 1e-14),
    "digamma": (jax.lax.digamma, special.digamma, np.r_[-2.5, -0.3, POSITIVE], 1e-14),
    "erfc": (jax.lax.erfc, special.erfc, np.r_[-np.inf, -5:26:0.1, np.inf], 0),
    "floor": (jnp.floor, np.floor, np.r_[SIGNED, -2.5, -0.5, 0.5, 1.5], 0),
    "power": (lambda x: x ** (x - 2), lambda x: x ** (x - 2), np.r_[-3, -2, 0, 0.5, 1, 2, 9.5], 0),
}


@pytest.mark.parametrize("name", SPECIAL_FUNCTIONS)
def test_special_function_in_a_kernel_matches_scipy(name):
    function, reference, x, atol = SPECIAL_FUNCTIONS[name]
    tile = jaxem.Data(x[:, None, None], np.ones((len(x), 1)))

    def sum_terms(model, params, data):
        return function(data.values * params.theta[0]).sum()

    run = compile_quickly(partial(run_fused, sum_terms, jaxem.Coin(), VECTOR_LAYOUT))
    with np.errstate(divide="ignore"):
        assert_allclose(run(tile, np.ones((len(x), 3))), reference(x), 2e-13, atol)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[::-1] @ x,
        lambda x: jnp.cumsum(x).sum(),
        lambda x: x.max(),
        lambda x: x[0],
        lambda x: (x[2:] * x[:-2]).sum(),
        lambda x: ((x - x.sum()) ** 2).sum(),
        lambda x: jnp.sort(x) @ x,
        lambda x: x[jnp.zeros(len(x), int)] @ x,
        lambda x: jnp.stack([x, 2 * x]).reshape(-1, 2).sum(0),
    ],
)
def test_sequence_model_that_rearranges_its_rows_is_not_fused(function):
    row = get_row(jaxem.Data(np.ones((1, 1, 1)), np.ones((1, 1))))
    with pytest.raises(NotFusableError):
        FusedProgram(
            lambda model, params, data: function(data.values[:, 0] * params.theta[0]),
            jaxem.LinearGaussianSSM(1),
            VECTOR_LAYOUT,
            row,
        )


@pytest.mark.parametrize("column_count", [12, 300])
def test_wide_model_is_not_fused(column_count):
    model = jaxem.GaussianMixture(8)
    batch = parse_data(model, np.ones((2, column_count)), False)
    layout = infer_layout(model, batch.make_template())
    row = get_row(batch.read_tile(np.zeros(1, int), 2, {"complete": True}))
    with pytest.raises(NotFusableError):
        FusedProgram(call_e_step, model, layout, row)


def test_mosaic_launch_runs_every_block_in_mosaics_interpreter():
    """That interpreter is too slow for the other tests, which replace `launch_blocks`."""
    from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams
    from jax.experimental.pallas import mosaic_gpu

    def sum_suffixes(model, params, data):
        def add_row(total, x):
            return total + x, total + x

        prefixes = jax.lax.scan(add_row, 0.0, data.values[:, 0] * params.theta[0])[1]
        return jax.lax.scan(add_row, 0.0, prefixes, reverse=True)[1].sum()

    x = np.random.default_rng(0).normal(size=(131, 3, 1))
    interpreted = partial(mosaic_gpu.kernel, interpret=InterpretGPUParams())
    run = partial(run_fused, sum_suffixes, jaxem.LinearGaussianSSM(1), VECTOR_LAYOUT)
    with (
        use_cpu(),
        patch.object(kernel, "launch_blocks", LAUNCH_BLOCKS),
        patch.object(mosaic_gpu, "kernel", interpreted),
    ):
        actual = jax.jit(run)(jaxem.Data(x, np.ones((131, 3))), np.full((131, 3), 2.0))
    assert_allclose(actual, 2 * x[..., 0] @ [6, 5, 3], 1e-12)
