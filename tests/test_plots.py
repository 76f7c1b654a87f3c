import io
from importlib import import_module

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import jaxem
from jaxem import plot
from tests.cases import CASES
from tests.helpers import TWO_COMPONENT_GMM

COLUMN_NAME = r"$\nonsense{$ <b>"  # invalid as Matplotlib mathtext


@pytest.fixture
def ax():
    figure = Figure()
    yield figure.subplots()
    figure.savefig(io.BytesIO())


@pytest.fixture
def frame(faithful):
    return pd.DataFrame(faithful, columns=[COLUMN_NAME, COLUMN_NAME + "2"])


def test_plot_mixture_draws_marginal_density_for_one_column(ax, frame):
    fit = jaxem.fit(TWO_COMPONENT_GMM, frame)
    assert plot.mixture(fit, frame, COLUMN_NAME, ax=ax) is ax
    x, y = ax.lines[-1].get_data()
    assert_allclose(np.trapezoid(y, x), 1, 0.01)
    assert_allclose(np.trapezoid(x * y, x), frame[COLUMN_NAME].mean(), 0.01)
    assert ax.get_xlabel() == COLUMN_NAME


def test_plot_mixture_draws_contour_per_component_for_two_columns(ax, frame):
    plot.mixture(jaxem.fit(TWO_COMPONENT_GMM, frame), frame, ax=ax)
    assert len(ax.collections) == 3
    assert_allclose(ax.collections[0].get_offsets(), frame)


def test_plot_mixture_draws_regression_lines(ax):
    model, data = CASES["regression mixture"]
    fit = jaxem.fit(model, data)
    slopes = [
        np.divide(*np.diff(line.get_data())[::-1]) for line in plot.mixture(fit, data, ax=ax).lines
    ]
    assert_allclose(np.ravel(slopes), fit.params.beta[:, 1])


def test_plot_states_shades_every_step_once(ax, frame):
    fit = jaxem.fit(jaxem.HiddenMarkov(jaxem.Gaussian(), 2), frame)
    collections = plot.states(fit, frame, COLUMN_NAME, ax=ax).collections
    widths = [
        sum(np.ptp(path.vertices[:, 0]) for path in collection.get_paths())
        for collection in collections
    ]
    assert_allclose(widths, np.bincount(jaxem.predict(fit, frame)))


def test_plot_gap_approaches_predicted_slope(ax, frame):
    fit = jaxem.fit(TWO_COMPONENT_GMM, frame, accelerator=None, history=True, tol=1e-8)
    observed, predicted = (line.get_ydata() for line in plot.gap(fit, frame, ax=ax).lines)
    assert_allclose(observed[-3:], predicted[-3:], 0.05)


def test_plot_bound_draws_tight_lower_bound(ax, frame):
    fit = jaxem.fit(TWO_COMPONENT_GMM, frame, accelerator=None, history=True)
    (positions, likelihood), (_, lower_bound), _ = (
        line.get_data() for line in plot.bound(fit, frame, ax=ax).lines
    )
    assert (lower_bound <= likelihood + 1e-9).all()
    assert positions[lower_bound.argmax()] == 1
    assert lower_bound[positions == 0] == pytest.approx(fit.history.log_likelihood[0])


def test_plot_spectrum_shows_slowest_parameter_in_title(ax, frame):
    report = jaxem.convergence(jaxem.fit(TWO_COMPONENT_GMM, frame), frame)
    assert_allclose(
        *(line.get_ydata() for line in plot.spectrum(report, ax=ax).lines[:2]), atol=1e-8
    )
    assert COLUMN_NAME in ax.get_title()


def test_plot_scores_and_plot_batch_summarize_batch(ax, faithful):
    selection = jaxem.select_batch(
        [jaxem.GaussianMixture(1), TWO_COMPONENT_GMM], [faithful[:136], faithful[136:]]
    )
    assert [bar.get_width() for bar in plot.scores(selection, ax=ax).patches] == [0, 2]
    assert_allclose(
        plot.scores(selection[0], ax=ax).collections[0].get_offsets()[:, 0], selection.scores[0]
    )
    assert (
        plot.batch(selection.fits[1], ax=Figure().subplots()).get_legend().texts[0].get_text()
        == "2 CONVERGED"
    )
    with pytest.raises(ValueError, match=r"fits\[0\]"):
        plot.mixture(selection.fits[1], faithful)


@pytest.mark.parametrize(
    ("name", "panel_count"), [("weather_by_city", 5), ("market_regimes", 9), ("slow_fit", 4)]
)
def test_example_returns_figure_with_expected_panels(name, panel_count):
    figure = import_module(f"examples.{name}").main()
    pyplot.close(figure)
    assert sum(ax.has_data() for ax in figure.axes) == panel_count
