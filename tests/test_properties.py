"""Property-based tests. They use few array shapes to limit the number of compilations."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxem
from jaxem.datasets import make_batch
from tests.helpers import (
    COVARIANCE_TYPES,
    TWO_COMPONENT_GMM,
    assert_same_fit,
    compute_log_likelihood,
    make_em_options,
)

pytestmark = pytest.mark.filterwarnings("ignore::jaxem.ConvergenceWarning")
SEEDS = st.integers(0, 2**31)


def make_dataset(seed, row_count=120):
    return make_batch(1, row_count, 2, 2, seed=seed).values[0]


@pytest.mark.parametrize(
    ("covariance_type", "accelerator"),
    [*((name, None) for name in COVARIANCE_TYPES), ("full", "squarem")],
)
@given(seed=SEEDS)
def test_log_likelihood_is_non_decreasing(covariance_type, accelerator, seed):
    x = make_dataset(seed)
    model = jaxem.GaussianMixture(2, covariance_type)
    fit = jaxem.fit(model, x, restarts=1, history=True, accelerator=accelerator, max_steps=30)
    iterates = zip(*fit.history.params.as_dict().values(), strict=True)
    expected = [
        compute_log_likelihood(model.Params(*fields), x, covariance_type) for fields in iterates
    ]
    assert_allclose(fit.history.log_likelihood, expected, 1e-11)
    # The differences are empty if the initial parameters have already converged.
    assert np.diff(expected).min(initial=0) > -1e-9


@given(seed=SEEDS, powers=st.tuples(*[st.floats(-12, 12)] * 2), shift=st.floats(-1e3, 1e3))
def test_fit_is_equivariant_to_scale_shift_and_column_order(seed, powers, shift):
    x = make_dataset(seed)
    scale = 10.0 ** np.array(powers)
    base_fit = jaxem.fit(TWO_COMPONENT_GMM, x, **make_em_options(15))
    transformed_fit = jaxem.fit(
        TWO_COMPONENT_GMM, ((x + shift) * scale)[:, ::-1], **make_em_options(15)
    )
    order = np.argsort(base_fit.params.means[:, 1])
    assert_allclose(transformed_fit.params.weights, base_fit.params.weights[order], 1e-7)
    assert_allclose(
        transformed_fit.params.means[:, ::-1] / scale - shift,
        base_fit.params.means[order],
        atol=1e-7,
    )
    assert_allclose(
        transformed_fit.log_likelihood + 120 * np.log(scale).sum(), base_fit.log_likelihood, 1e-9
    )


@given(seed=SEEDS)
def test_integer_weights_equal_repeated_rows(seed):
    x = make_dataset(seed, 40)
    counts = np.random.default_rng(seed).integers(0, 4, 40)
    weighted_fit = jaxem.fit(TWO_COMPONENT_GMM, jaxem.Data(x, counts), **make_em_options(10))
    assert_same_fit(
        weighted_fit,
        jaxem.fit(TWO_COMPONENT_GMM, x.repeat(counts, 0), **make_em_options(10)),
        rtol=1e-7,
    )


@given(seed=SEEDS, lengths=st.lists(st.integers(70, 250), min_size=2, max_size=4))
def test_fit_batch_matches_individual_fits(seed, lengths):
    datasets = [make_dataset(seed + i, row_count) for i, row_count in enumerate(lengths)]
    em_fits = jaxem.fit_batch(TWO_COMPONENT_GMM, datasets, **make_em_options(10))
    accelerated_fits = jaxem.fit_batch(TWO_COMPONENT_GMM, datasets)
    for i, x in enumerate(datasets):
        assert_same_fit(em_fits[i], jaxem.fit(TWO_COMPONENT_GMM, x, **make_em_options(10)))
        assert_allclose(
            accelerated_fits[i].log_likelihood,
            jaxem.fit(TWO_COMPONENT_GMM, x).log_likelihood,
            atol=1e-5,
        )
    assert (np.diff(accelerated_fits.params.means[..., 0]) > 0).all()
