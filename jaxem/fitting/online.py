"""Online EM, which reads a source once.

The first rows are fitted exactly. Each later minibatch moves the parameters halfway to its own EM
step, and the result is the Polyak average of those steps. After n rows a minibatch has about 8√n,
so the bias of its step stays below the standard error.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.core.loop import MAX_ROUNDING_ERROR
from jaxem.core.model import Model
from jaxem.core.params import Layout, is_in_domain
from jaxem.core.problem import PresummedProblem, convert_point
from jaxem.core.status import Status, has_usable_estimate
from jaxem.core.units import Units
from jaxem.fitting.driver import fit_datasets, warn_if_not_converged
from jaxem.fitting.options import FitOptions
from jaxem.fitting.preprocessing import load_tile
from jaxem.fitting.stream_passes import RowSums, StreamPasses
from jaxem.inputs.batch import Batch
from jaxem.inputs.chunks import ChunkSurvey, parse_chunk, split_rows
from jaxem.inputs.parameters import flatten_fields
from jaxem.inputs.transfers import download
from jaxem.inputs.tree_utils import index_tree
from jaxem.results.convergence_warning import emit_warning
from jaxem.results.fit_result import Fit
from jaxem.runtime.bucketing import make_buckets
from jaxem.runtime.compilation import Kernel

_EXACT_ROWS = 2**15
_CHUNK_ROWS = 2**12
_MESSAGE = (
    "One pass of online EM, which tests no convergence and computes no log-likelihood. "
    "For those, continue with fit_stream(model, source, init=fit.params)."
)

_convert_point = Kernel(convert_point)


@Kernel
def _take_step(
    model: Model, layout: Layout, units: Units, sums: RowSums, point: Array
) -> tuple[Array, Array]:
    """Return the EM step from `point`, and whether it is non-degenerate."""
    problem = PresummedProblem(model, layout, units, sums, jnp.zeros(()))
    image = problem.em_step(point)
    is_precise = problem.estimate_rounding_error(image) < MAX_ROUNDING_ERROR
    return image, is_in_domain(layout.unflatten(image)) & is_precise


def fit_online(model: Model, source_chunks: Iterator[Batch], options: FitOptions) -> Fit:
    chunks = (
        parse_chunk(model, rows, chunk.metadata)
        for chunk in source_chunks
        for rows in split_rows(model, chunk, _CHUNK_ROWS)
    )
    survey = ChunkSurvey()
    for chunk in chunks:
        survey = survey.merge(model, ChunkSurvey.from_chunks(model, [chunk], survey.row_count))
        if survey.row_count >= _EXACT_ROWS or survey.issue:
            break
    exact_fit = fit_datasets(model, survey.make_sample_batch(model), options)[0]
    if not has_usable_estimate(exact_fit.status) or (next_chunk := next(chunks, None)) is None:
        warn_if_not_converged(exact_fit, options)
        return exact_fit
    return _continue_online(exact_fit, survey, chain([next_chunk], chunks))


def _get_minibatch_rows(row_count: int) -> float:
    return max(_CHUNK_ROWS, 8 * row_count**0.5)


def _continue_online(exact_fit: Fit, survey: ChunkSurvey, chunks: Iterator[Batch]) -> Fit:
    model, layout = exact_fit.model, exact_fit.layout
    sample = survey.make_sample_batch(model)
    bucket = next(make_buckets(model, layout, sample))
    tile_units = download(load_tile(model, sample, bucket, bucket.indices)[0].units)
    units, reference = index_tree(tile_units, 0), survey.get_reference_row()
    start = flatten_fields(layout, exact_fit.params.as_dict())[0]
    point = average = download(_convert_point(model, layout, start, units))
    row_count, n_observations = survey.row_count, float(exact_fit.n_observations)
    n_steps = exact_fit.n_steps
    minibatch_sums, minibatch_observations, minibatch_rows = None, 0.0, 0

    for chunk in chunks:
        complete = _validate_chunk(model, survey, chunk, row_count)
        passes = StreamPasses(model, tile_units, reference, complete)
        _, stacked_sums = passes.sum_statistics(model, layout, [chunk], point[None], np.float64)
        sums = index_tree(stacked_sums, 0)
        if not np.isfinite(sums[1]):
            raise ValueError(
                f"The fit of the first {row_count:,} rows makes a later row impossible. Shuffle "
                "the rows, or use prior='weak' or online=False."
            )
        minibatch_sums = jax.tree.map(np.add, minibatch_sums, sums) if minibatch_sums else sums
        _, (totals, _) = passes.sum_totals([chunk])
        minibatch_observations += totals.n_observations.item()
        minibatch_rows += chunk.lengths[0]
        row_count += chunk.lengths[0]
        if minibatch_rows < _get_minibatch_rows(row_count) or not minibatch_observations:
            continue
        # Scaling to all rows so far gives a prior its correct weight.
        factor = 1 + n_observations / minibatch_observations
        scaled_sums = jax.tree.map(lambda x, factor=factor: x * factor, minibatch_sums)
        image, is_valid = download(_take_step(model, layout, units, scaled_sums, point))
        if is_valid:  # otherwise the minibatch grows until its step is valid
            n_observations, n_steps = n_observations + minibatch_observations, n_steps + 1
            point = (point + image) / 2
            average = average + (image - average) * minibatch_observations / n_observations
            minibatch_sums, minibatch_observations, minibatch_rows = None, 0.0, 0

    if minibatch_rows > 2 * _get_minibatch_rows(row_count):
        emit_warning(
            f"The last {minibatch_rows:,} rows were not used, because a component collapsed on "
            "them. Shuffle the rows."
        )
    estimate = np.where(layout.free, _convert_point(model, layout, average, units.inverse()), start)
    return replace(
        exact_fit,
        params=layout.unflatten(estimate),
        log_likelihood=np.nan,
        objective=np.nan,
        status=Status.MAX_STEPS,
        n_steps=n_steps,
        n_observations=n_observations,
        message=_MESSAGE,
    )


def _validate_chunk(
    model: Model, survey: ChunkSurvey, chunk: Batch, first_row_index: int
) -> bool | None:
    """Raise ValueError if `chunk` is invalid or unlike the first rows. Return its complete flag."""
    chunk_survey = ChunkSurvey.from_chunks(model, [chunk], first_row_index)
    one_row = chunk_survey.sample and chunk_survey.get_reference_row()  # enough to compare shapes
    return survey.merge(model, replace(chunk_survey, sample=one_row)).get_complete_flag(model)
