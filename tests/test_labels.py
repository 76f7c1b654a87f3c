"""Rows, columns and groups are paired by their labels, and a fit knows its data."""

import pickle
from decimal import Decimal

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxem
from jaxem import Data, Gaussian
from jaxem.inputs import lazy_arrays
from jaxem.sklearn import Imputer

FRAME = pd.DataFrame(jaxem.datasets.faithful(), columns=["length", "wait"])
TABLE = FRAME.assign(site=np.tile(list("dbca"), 68))
WEIGHTS = pd.Series(np.where(FRAME.length > 3, 5.0, 1.0))


@pytest.fixture(scope="module")
def fit():
    return jaxem.fit(Gaussian(), FRAME)


@pytest.fixture(scope="module")
def fits():
    return jaxem.fit_groups(Gaussian(), TABLE, by="site")


def test_weights_are_aligned_by_index():
    actual = jaxem.fit(Gaussian(), Data(FRAME.sort_values("wait"), WEIGHTS)).params.mean
    assert_allclose(actual, np.average(FRAME, 0, WEIGHTS))


def test_arrays_of_sequences_are_aligned_by_index():
    parts = [FRAME.wait[:3], FRAME.wait[3:5]]
    data = Data.from_sequences(parts, covariates=[FRAME.iloc[[2, 0, 1]], FRAME.iloc[[4, 3]]])
    assert_array_equal(data.covariates.to_numpy(), FRAME[:5])


@pytest.mark.parametrize(
    "data",
    [
        Data(FRAME, WEIGHTS.set_axis(WEIGHTS.index + 1)),
        Data(FRAME.set_axis(FRAME.index // 2), WEIGHTS.set_axis(WEIGHTS.index[::-1] // 2)),
        Data(FRAME.to_numpy(), WEIGHTS, noise=FRAME[::-1]),
    ],
    ids=["other labels", "duplicates", "values without labels"],
)
def test_indexes_that_cannot_be_aligned_are_rejected(data):
    with pytest.raises(ValueError, match=r"different indexes.*to_numpy"):
        jaxem.fit(Gaussian(), data)


def test_labeled_parameters_follow_column_order(fit):
    reordered, expected = FRAME[["wait", "length"]], fit.log_likelihood
    moments = {"mean": FRAME.mean(), "covariance": FRAME.cov(ddof=0)}
    for params in (fit.params, pickle.loads(pickle.dumps(fit.params.replace())), moments):
        assert_allclose(jaxem.log_likelihood(Gaussian(), params, reordered), expected)
    fixed = {"mean": pd.Series({"length": True, "wait": False})}
    init = {"mean": pd.Series({"length": 3.0, "wait": 0})}
    assert jaxem.fit(Gaussian(), reordered, init=init, fixed=fixed).params.mean[1] == 3
    with pytest.raises(ValueError, match=r"is for the columns \['length', 'wait'\]"):
        jaxem.evaluate(Gaussian(), fit.params, FRAME.rename(columns={"wait": "delay"}))


def test_coefficients_keep_their_intercept_first():
    model, covariates = jaxem.Regression(), FRAME.assign(wait=np.arange(272.0))
    expected = jaxem.fit(model, Data(FRAME.wait, covariates=covariates))
    beta = pd.Series(expected.params.beta, ["const", "length", "wait"])[::-1]
    data = Data(FRAME.wait, covariates=covariates[["wait", "length"]])
    for params in (expected.params, {"beta": beta, "sigma": expected.params.sigma}):
        assert_allclose(jaxem.log_likelihood(model, params, data), expected.log_likelihood)


def test_labeled_parameters_follow_group_keys(fits):
    means = TABLE.groupby("site").mean()
    for init in ({"mean": means}, fits[::-1].params):
        actual = jaxem.fit_groups(Gaussian(), TABLE, "site", init=init, fixed=["mean"])
        assert_allclose(actual.params.mean, means.loc[list("dbca")])
    with pytest.raises(ValueError, match="no entry for site=a"):
        jaxem.fit_groups(Gaussian(), TABLE, "site", init=fits[:3].params)


def test_pandas_fields_are_matched_by_their_own_index(fits):
    means = TABLE.groupby("site").mean()
    actual = jaxem.evaluate(Gaussian(), fits.params.replace(mean=means), TABLE)
    assert_allclose(actual.log_likelihood, fits.log_likelihood)
    numbered, options = FRAME.assign(site=[1, 0] * 136), {"fixed": ["mean"]}
    init = fits[0].params.replace(mean=means[:2].reset_index(drop=True))
    actual = jaxem.fit_groups(Gaussian(), numbered, "site", init=init, **options)
    assert_allclose(actual.params.mean, means[1::-1])
    init = {"mean": pl.from_pandas(means[["wait", "length"]])}
    assert_allclose(
        jaxem.fit_groups(Gaussian(), TABLE, "site", init=init, **options).params.mean, means
    )
    with pytest.raises(ValueError, match="several entries"):
        jaxem.fit_groups(Gaussian(), TABLE, "site", init={"mean": pd.concat([means, means])})


def test_sample_matches_covariates_by_name():
    params = jaxem.fit(jaxem.Regression(), Data(FRAME.wait**2, covariates=FRAME)).params
    draws = [
        jaxem.sample(jaxem.Regression(), params, 272, covariates=x)
        for x in (FRAME, FRAME[["wait", "length"]])
    ]
    assert_array_equal(*draws)


def test_operations_on_batches_respect_labels(fit, fits):
    assert_array_equal(fits.updated([0, 1], fits[1::-1]).params.mean, fits.params.mean)
    reordered = jaxem.evaluate(Gaussian(), fit.params, FRAME[["wait", "length"]])
    with pytest.raises(ValueError, match="columns"):
        jaxem.concatenate([jaxem.fit(Gaussian(), FRAME.to_numpy()), fit, reordered])
    with pytest.raises(ValueError, match="columns"):
        jaxem.match_components(reordered, fit, FRAME)


def test_estimators_align_sample_weight():
    imputer = Imputer(prior=None).fit(FRAME, sample_weight=WEIGHTS[::-1])
    assert_allclose(imputer.fit_.params.mean, np.average(FRAME, 0, WEIGHTS))


def test_fit_of_one_group_uses_only_its_rows(fits):
    rows = FRAME[TABLE.site == "b"]
    for data in (TABLE, rows):
        assert_allclose(jaxem.standard_errors(fits[1], data).mean, rows.sem(ddof=0), 1e-6)
    assert_array_equal(np.isfinite(jaxem.log_density(fits[1], TABLE)), TABLE.site == "b")
    chunks = list(jaxem.in_chunks(jaxem.log_density, fits[1], [TABLE[:100], TABLE[100:]], 100))
    assert [rows.stop for rows, _ in chunks] == [100, 200, 272]
    assert_array_equal(np.isfinite(np.concatenate([x for _, x in chunks])), TABLE.site == "b")
    assert_allclose(jaxem.log_likelihood(Gaussian(), fits[1].params, TABLE), fits.objective[1])


def test_record_batches_and_lazy_frames_are_matched_by_name():
    batch = pa.RecordBatch.from_pandas(FRAME)
    chunks = [batch, batch.select(["wait", "length"]), pl.from_pandas(FRAME).lazy()]
    assert_allclose(jaxem.fit_stream(Gaussian(), chunks).params.mean, FRAME.mean())


@pytest.mark.parametrize("function", [jaxem.fit_batch, jaxem.fit_stream])
def test_column_that_first_frame_lacks_is_rejected(function):
    with pytest.raises(ValueError, match="an earlier one has only"):
        function(Gaussian(), [FRAME[["length"]], FRAME])


@pytest.mark.parametrize("names", [[1, "1"], ["a", "a"]])
def test_ambiguous_column_names_are_rejected(names):
    with pytest.raises(ValueError, match="names"):
        jaxem.fit(Gaussian(), FRAME.set_axis(names, axis=1))


def test_decimals_are_numbers():
    frame = FRAME.assign(length=[Decimal(str(x)) for x in FRAME.length])
    assert_allclose(jaxem.fit(Gaussian(), frame).params.mean, FRAME.mean())


def test_covariates_without_columns_leave_the_intercept():
    data = Data(FRAME.wait, covariates=FRAME[[]])
    assert_allclose(jaxem.fit(jaxem.Regression(), data).params.beta, [FRAME.wait.mean()])
    with pytest.raises(ValueError, match="no columns"):
        jaxem.fit(jaxem.Regression(intercept=False), data)


@pytest.mark.parametrize("missing", [np.nan, None, pd.NA])
def test_missing_group_label_in_list_is_rejected(missing):
    with pytest.raises(ValueError, match="group is missing"):
        jaxem.fit(jaxem.LinearMixedModel(), Data(FRAME.wait, groups=[missing, *TABLE.site[1:]]))


@pytest.mark.parametrize("make_frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_nan_and_null_keys_form_one_group(make_frame):
    frame = make_frame({"key": [np.nan, None, 0.0, -0.0] * 68, "wait": FRAME.wait.tolist()})
    assert_array_equal(jaxem.fit_groups(Gaussian(), frame, "key").n_observations, [136, 136])


def test_group_that_spans_chunks_is_rejected():
    chunks = [Data(x.wait, groups=x.site) for x in (TABLE[:100], TABLE[100:])]
    with pytest.raises(ValueError, match="in chunk 1 and in an earlier one"):
        jaxem.fit_stream(jaxem.LinearMixedModel(), chunks)


def test_chunks_from_sequences_may_repeat_their_indices():
    model, parts = jaxem.LinearMixedModel(), np.split(FRAME.wait.to_numpy(), 8)
    chunks = [Data.from_sequences(parts[:4]), Data.from_sequences(parts[4:])]
    assert jaxem.fit_stream(model, chunks, tol=0, max_steps=0).n_observations == 272


ANALYSES = [
    jaxem.standard_errors,
    jaxem.parameter_covariance,
    jaxem.convergence,
    jaxem.gains,
    jaxem.bootstrap,
    jaxem.refit,
]


@pytest.mark.parametrize("analyze", ANALYSES)
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x, weights: x, "weights were left out"),
        (lambda x, weights: Data(x[::-1], weights), "datasets are reordered"),
        (lambda x, weights: Data(x[..., ::-1], weights), "columns are reordered"),
    ],
)
def test_analyses_reject_other_data(analyze, change, cause):
    x, weights = FRAME.to_numpy().reshape(2, 136, 2), np.full((1, 136), 2)
    fits = jaxem.fit_batch(Gaussian(), Data(x, weights), history=True)
    with pytest.raises(ValueError, match=f"not what was fitted.*{cause}.*evaluate"):
        analyze(fits, change(x, weights))


def test_analyses_accept_same_values_in_float32(fit):
    errors = jaxem.standard_errors(fit, FRAME.astype("float32"))
    assert_allclose(errors.mean, FRAME.sem(ddof=0), 1e-5)


def test_refit_with_new_prior_replaces_every_fit():
    x = FRAME.to_numpy()
    datasets = [x[:136], np.r_[np.tile(x[0], (68, 1)), x[:68] + 10]]
    with pytest.warns(jaxem.ConvergenceWarning, match="DEGENERATE"):
        fits = jaxem.fit_batch(jaxem.GaussianMixture(2), datasets, restarts=1)
    refitted = jaxem.refit(fits, datasets, prior="weak", restarts=1)
    assert refitted.converged.all() and (refitted.objective != refitted.log_likelihood).all()
    with pytest.raises(TypeError, match="Omit which"):
        jaxem.refit(fits, datasets, [1], prior="weak")


class RecordingArray:
    """A lazy array that records the size of each read."""

    def __init__(self, array):
        self.array, self.shape, self.dtype, self.sizes = array, array.shape, array.dtype, []

    def __getitem__(self, selection):
        self.sizes.append(self.array[selection].size)
        return self.array[selection]


def test_lazy_arrays_are_read_in_blocks(fit, monkeypatch):
    monkeypatch.setattr(lazy_arrays, "BLOCK_ELEMENTS", 136)
    x, batch = FRAME.to_numpy(), FRAME.to_numpy().reshape(4, 68, 2)
    fits, lazy_rows, lazy_batch = (
        jaxem.fit_batch(Gaussian(), batch),
        *map(RecordingArray, (x, batch)),
    )
    parts = [part for _, part in jaxem.in_chunks(jaxem.log_density, fit, lazy_rows)]
    assert_allclose(np.concatenate(parts), jaxem.log_density(fit, x))
    for data in (lazy_batch, da.from_array(batch, (3, 68, 2))):
        assert_allclose(jaxem.standard_errors(fits, data).mean, batch.std(1) / 68**0.5, 1e-6)
    assert max(lazy_rows.sizes + lazy_batch.sizes) == 136


def compute_labeled_results(table, weights, init, pooled_init):
    """Return the deterministic result of each public function, as series with labels."""
    model, frame, results = jaxem.GaussianMixture(2), table.drop(columns="site"), {}
    fits = jaxem.fit_groups(model, table, "site", init=init, tol=1e-9)
    data = Data(frame, weights)
    fit = jaxem.fit(model, data, init=pooled_init, tol=1e-9, history=True, accelerator=None)

    def label_params(params):
        return pd.Series(np.concatenate([x.ravel() for x in params.as_dict().values()]), fit.names)

    for name, batch in {
        "fit_groups": fits,
        "evaluate": jaxem.evaluate(model, init, table),
        "refit": jaxem.refit(fits, table, slice(None), init=init, tol=1e-9),
        "match_components": jaxem.match_components(fits, fits[::-1], table),
    }.items():
        results[name] = batch.to_frame().set_index("site")[["bic", *fits.names]].stack()
    for name, single in {
        "fit": fit,
        "fit_batch": jaxem.fit_batch(model, [data], init=pooled_init, tol=1e-9)[0],
        "select": jaxem.select([model], data, init=pooled_init, tol=1e-9).fits[0],
        "fit_stream": jaxem.fit_stream(model, [data], init=pooled_init, tol=0, max_steps=3),
    }.items():
        results[name] = label_params(single.params)
    for function in (jaxem.log_density, jaxem.predict):
        results[function.__name__] = pd.Series(function(fits, table), table.index)
    responsibilities = jaxem.posterior(fits, table).responsibilities
    results["posterior"] = pd.Series(responsibilities[:, 0], table.index)
    ((_, densities),) = jaxem.in_chunks(jaxem.log_density, fit, frame)
    results["in_chunks"] = pd.Series(densities, table.index)
    results["standard_errors"] = label_params(jaxem.standard_errors(fit, data))
    for function in (jaxem.Q, jaxem.H):
        results[function.__name__] = pd.Series(function(model, init, init, table), list("dbca"))
    results["convergence"] = pd.Series(jaxem.convergence(fits, table).rate, fits.keys["site"])
    covariance = jaxem.parameter_covariance(fit, data)
    variances = pd.Series(np.diag(covariance.matrix), covariance.names)
    results["parameter_covariance"] = variances.filter(like="means")
    results["gains"] = pd.Series(jaxem.gains(fit, data).total[:3])
    return results


@pytest.mark.slow
def test_permuting_labeled_input_changes_no_labeled_result():
    model, start = jaxem.GaussianMixture(2), {"means": [[2, 55], [4, 80]]}
    options = {"init": start, "restarts": 1, "tol": 0, "max_steps": 1}
    inits = (
        jaxem.fit_groups(model, TABLE, "site", **options).params,
        jaxem.fit(model, FRAME, **options).params,
    )
    expected = compute_labeled_results(TABLE, WEIGHTS, *inits)
    for seed in range(4):
        rng = np.random.default_rng(seed)
        table = TABLE.iloc[rng.permutation(272), np.roll(np.arange(3)[::-1], seed)]
        weights = WEIGHTS.iloc[rng.permutation(272)]
        original_bytes = pickle.dumps((table, weights, inits))
        for name, actual in compute_labeled_results(table, weights, *inits).items():
            assert_allclose(actual[expected[name].index], expected[name], 1e-4, 1e-6, err_msg=name)
        assert pickle.dumps((table, weights, inits)) == original_bytes
