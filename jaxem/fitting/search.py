"""How many starts a dataset gets, and which of them continue. Each dataset is judged alone."""

from collections.abc import Callable
from enum import Enum, auto
from itertools import cycle
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxem.core.capabilities import SupportsMoves, supports
from jaxem.core.model import Model
from jaxem.fitting.ranking import RunQuality
from jaxem.inputs.sampling import SAMPLE_ROWS

SCREENING_TOL = 1e-2  # nats
SCREENING_MAX_STEPS = 200  # accelerated steps
_HALVING_STEPS = (9, 19, 39)  # accelerated steps, after which the worse runs are dropped
_PLAIN_STEP_RATIO = 3
_MAX_WAVE_SIZE = 16
_WAVE_SIZES = (8, 8, *[_MAX_WAVE_SIZE] * 64)  # after the first; moves alternate with new starts
_MIN_STARTS_WITHOUT_MAXIMUM = 10  # for a dataset on which every start is degenerate or spurious
NEIGHBOR_WAVE_SIZE = 8

SAME_MAXIMUM_TOLERANCE = 0.02  # nats
_SIGNIFICANT_GAIN = 1.0  # nats
_MAX_DEFICIT = 50.0  # nats, which also stands for a wave without a regular maximum
_LARGE_SAMPLE_RATIO = 20  # observations per parameter, below which noise causes local maxima
_MAX_MISFIT = 2.0  # about the 99th percentile for samples from a Gaussian mixture
_MAX_WORK = 2**28  # starts × observations × parameters
_MIN_START_LIMIT = 24  # whatever the work, and where every start has failed
_SPURIOUS_START_LIMIT = 200  # where no start has reached a regular maximum


class _Effort(NamedTuple):
    """A search ends at either count. Both are tuned on `benchmarks maxima`."""

    agreement_count: int
    start_count: int


# If every component passes its goodness-of-fit test, a split can fit only sampling noise.
_WELL_FITTED_EFFORT, _DEFAULT_EFFORT = _Effort(2, 12), _Effort(8, 52)


class Origin(Enum):
    """Where the starts of a wave come from."""

    NEW = auto()
    MOVE = auto()  # the best maximum so far
    NEIGHBOR = auto()  # an earlier fit of the model, and one with another number of components


class StoppingCriteria(NamedTuple):
    tol: float
    max_steps: int


class Wave(NamedTuple):
    """Starts that run together.

    Attributes:
        size: the number of starts on each dataset.
        origin: where they come from.
        screenings: successive criteria. After each but the last, only the better runs continue.
    """

    size: int
    origin: Origin
    screenings: tuple[StoppingCriteria, ...]

    def count_survivors(self, level: int) -> int:
        """Return how many runs continue after ``screenings[level]``. A small wave keeps more."""
        halved = max(self.size, _MAX_WAVE_SIZE) >> (level + 1)
        return max(min(halved, self.size * (len(_HALVING_STEPS) - level) // 4), 1)


class Scores(NamedTuple):
    """The `RunQuality` and the objective of runs. The last axis is that of the datasets."""

    quality: np.ndarray
    objective: np.ndarray

    def find_equal(self, other: "Scores") -> np.ndarray:
        """Return a mask of the runs that are at the maximum of `other`."""
        with np.errstate(invalid="ignore"):
            is_near = abs(self.objective - other.objective) < SAME_MAXIMUM_TOLERANCE
        return is_near & (self.quality == other.quality)


def make_waves(
    model: Model, first_size: int, final: StoppingCriteria, is_screened: bool, is_accelerated: bool
) -> list[Wave]:
    """Return the waves of the default search, of which a dataset runs as many as it needs."""
    screenings: tuple[StoppingCriteria, ...] = (final,)
    if is_screened:
        limits = [*_HALVING_STEPS, SCREENING_MAX_STEPS]
        if not is_accelerated:
            limits = [*(_PLAIN_STEP_RATIO * x for x in _HALVING_STEPS), final.max_steps]
        steps = sorted({min(x, limits[-1], final.max_steps) for x in limits})
        screenings = tuple(StoppingCriteria(max(final.tol, SCREENING_TOL), x) for x in steps)
    waves = [Wave(first_size, Origin.NEW, screenings)]
    if is_screened and supports(model, SupportsMoves):
        origins = cycle((Origin.MOVE, Origin.NEW))
        waves += [Wave(size, next(origins), screenings) for size in _WAVE_SIZES]
    elif first_size < _MIN_STARTS_WITHOUT_MAXIMUM:
        waves.append(Wave(_MIN_STARTS_WITHOUT_MAXIMUM - first_size, Origin.NEW, screenings))
    return waves


def select_survivors(runs: Scores, best: Scores, count: int) -> np.ndarray:
    """Return a mask of each dataset's best `count` runs, among those that are not at `best`."""
    score = np.nan_to_num(runs.objective, nan=-np.inf, neginf=-np.inf)
    with np.errstate(invalid="ignore"):  # Rounded, so that the units do not break a tie.
        deficit = np.round(score.max(0) - score, 3)
    return np.lexsort((deficit, runs.quality, runs.find_equal(best)), axis=0).argsort(0) < count


class SearchState:
    """What the waves so far have found on each dataset.

    Attributes:
        best: the scores of the best run.
        start_counts: the starts that have run.
        agreement_counts: those that reached the best maximum, without having started from it.
    """

    def __init__(self, waves: list[Wave], n_observations: np.ndarray, parameter_count: int) -> None:
        count, n_observations = len(n_observations), np.fmax(n_observations, 1)
        self.best = Scores(np.full(count, RunQuality.NOT_RUN), np.full(count, np.nan))
        self.start_counts, self.agreement_counts = np.zeros((2, count), int)
        self._is_adaptive = any(wave.origin is Origin.MOVE for wave in waves)
        self._first_size = waves[0].size
        self._max_starts = np.fmax(_MAX_WORK / n_observations / parameter_count, _MIN_START_LIMIT)
        self._is_large_sample = n_observations > _LARGE_SAMPLE_RATIO * parameter_count
        # The weights of a long dataset's sample add up to all its rows, which inflates a statistic.
        self._max_misfits = _MAX_MISFIT * np.fmax(n_observations / SAMPLE_ROWS, 1)
        self._has_improved = np.zeros(count, bool)
        # Of the waves of new starts: their total size, and the sum of size × typical objective.
        self._new_counts, self._objective_sums = np.zeros((2, count))

    def record_wave(self, wave: Wave, positions: np.ndarray, runs: Scores, best: Scores) -> None:
        """Add the (starts, positions) `runs`, after which the (positions,) `best` are the best."""
        previous = Scores(*(x[positions] for x in self.best))
        is_unchanged, counts = best.find_equal(previous), runs.find_equal(best).sum(0)
        total_counts = self.agreement_counts[positions] + counts * (wave.origin is Origin.NEW)
        self.agreement_counts[positions] = np.where(is_unchanged, total_counts, counts)
        self.start_counts[positions] += wave.size
        self._has_improved[positions] = best.objective > previous.objective + _SIGNIFICANT_GAIN
        self.best.quality[positions], self.best.objective[positions] = best
        if wave.origin is Origin.NEW:
            is_regular = runs.quality == RunQuality.REGULAR
            ranked = np.sort(np.where(is_regular, runs.objective, -np.inf), axis=0)
            typical = ranked[-1 - is_regular.sum(0) * 3 // 8, np.arange(len(positions))]
            typical = np.fmax(typical, best.objective - _MAX_DEFICIT)
            self._objective_sums[positions] += wave.size * np.where(
                np.isfinite(typical), typical, 0
            )
            self._new_counts[positions] += wave.size

    def find_unfinished(
        self, positions: np.ndarray, measure_misfits: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray:
        """Return those of `positions` that need another wave.

        `measure_misfits` maps positions to the `SupportsMisfit` statistics of their best maxima.
        """
        has_maximum = self.best.quality == RunQuality.REGULAR
        if not self._is_adaptive:
            return positions[~has_maximum[positions]]
        # Maxima are many where typical starts end far below the best.
        deficits = self.best.objective - self._objective_sums / np.maximum(self._new_counts, 1)
        is_unfinished = self._needs_more_starts(_DEFAULT_EFFORT, deficits**2)
        consensus = max(self._first_size, 3) - self._is_large_sample
        is_unfinished &= (self.start_counts > self._first_size) | (
            self.agreement_counts < consensus
        )
        is_spurious = self.best.quality == RunQuality.SPURIOUS
        start_limits = np.where(is_spurious, _SPURIOUS_START_LIMIT, _MIN_START_LIMIT)
        is_unfinished = np.where(has_maximum, is_unfinished, self.start_counts < start_limits)
        is_unfinished &= self.start_counts < self._max_starts
        positions = positions[is_unfinished[positions]]

        can_stop = has_maximum & self._is_large_sample
        can_stop &= ~self._needs_more_starts(_WELL_FITTED_EFFORT)
        if len(tested := positions[can_stop[positions]]):
            is_well_fitted = measure_misfits(tested) < self._max_misfits[tested]
            return np.setdiff1d(positions, tested[is_well_fitted])
        return positions

    def _needs_more_starts(self, effort: _Effort, extra_count: ArrayLike = 0) -> np.ndarray:
        is_promising = self.start_counts < np.add(effort.start_count, extra_count)
        is_promising |= self._has_improved
        return is_promising & (self.agreement_counts < effort.agreement_count)
