"""The decisions that apply to every dataset of one call."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxem.core import hooks
from jaxem.core.accelerators import resolve_accelerator
from jaxem.core.blocks import get_start_width
from jaxem.core.capabilities import SupportsRelabeling, supports
from jaxem.core.fixed import apply_fixed, get_fixed_masks
from jaxem.core.loop import Settings
from jaxem.core.maximization import validate_m_step
from jaxem.core.model import Model, is_grouped
from jaxem.core.newton_policy import make_newton_policy
from jaxem.core.params import Layout
from jaxem.core.prior import get_field_priors, validate_prior
from jaxem.core.stopping import Gap, resolve_stopping_rule
from jaxem.fitting.options import FitOptions
from jaxem.fitting.search import NEIGHBOR_WAVE_SIZE, Origin, StoppingCriteria, Wave, make_waves
from jaxem.fitting.starts import Neighbor
from jaxem.inputs.batch import Batch
from jaxem.inputs.memory import (
    VECTORS_PER_RUN,
    count_result_elements,
    get_memory_limit,
    require_memory,
)
from jaxem.inputs.parameter_labels import AxisLabels, match_labels
from jaxem.inputs.parameters import infer_layout, parse_parameters
from jaxem.inputs.sampling import MAX_UNSAMPLED_ROWS

MAX_HISTORY_ELEMENTS = 2**29  # 4 GiB


class Stage(NamedTuple):
    """A variant of the model, and the precision in which it runs."""

    model: Model
    settings: Settings
    dtype: type[np.floating]


class FitPlan(NamedTuple):
    """How to fit each dataset of `batch`.

    Attributes:
        model: with its prior, and adapted to the fixed entries.
        batch: the datasets, or a sample of one dataset whose rows are in a `DataSource`.
        layout: of the parameters.
        options: as the user gave them.
        init: the fields of the `init` option, each with a leading axis of datasets.
        sorts_components: whether results are put in canonical order, as no input sets an order.
        stages: from the fastest to the most precise. Each continues what the last left unresolved.
        waves: the starts. Every dataset runs the first wave, and as many others as it needs.
        final: the criteria to which each dataset's best run continues.
        neighbor: the fits from which a wave with that origin starts.
    """

    model: Model
    batch: Batch
    layout: Layout
    options: FitOptions
    init: dict[str, np.ndarray]
    sorts_components: bool
    stages: list[Stage]
    waves: list[Wave]
    final: StoppingCriteria
    neighbor: Neighbor | None = None

    @property
    def restart_count(self) -> int:
        """The number of starts that every dataset has."""
        return self.waves[0].size

    @property
    def has_fixed_run_count(self) -> bool:
        """Whether every dataset has `restart_count` runs, all of which meet the final criteria."""
        return len(self.waves) == 1 and self.waves[0].screenings == (self.final,)

    @property
    def slot_count(self) -> int:
        """The number of runs that a dataset holds at once: a wave, and the best run before it."""
        return max([self.restart_count, *(wave.size + 1 for wave in self.waves[1:])])

    def start_from(self, neighbor: Neighbor) -> "FitPlan":
        """Return the plan with one wave of starts from `neighbor`, in place of its search."""
        wave = self.waves[0]._replace(size=NEIGHBOR_WAVE_SIZE, origin=Origin.NEIGHBOR)
        return self._replace(waves=[wave], neighbor=neighbor)


def make_plan(model: Model, batch: Batch, options: FitOptions) -> FitPlan:
    """Validate the options against the model and the data, before anything compiles."""
    if options.prior is not None:
        model = model.with_prior(options.prior)
    layout = infer_layout(model, batch.make_template())
    fixed = match_labels(model, options.fixed, layout, AxisLabels(batch.metadata), "fixed")
    model, layout = apply_fixed(model, layout, fixed)
    init, batch = parse_parameters(
        model, {} if options.init is None else options.init, layout, batch, "init"
    )
    for name in get_fixed_masks(model, layout).keys() - init.keys():
        raise ValueError(f"fixed has {name!r}, whose value comes from init. Add it to init.")
    validate_m_step(model, layout)
    validate_prior(model, layout)

    has_automatic_start = len(init) < len(layout.shapes)
    if not has_automatic_start and (options.restarts or 1) > 1:
        raise ValueError(
            f"restarts={options.restarts} would repeat one start, since init has every field. "
            "Omit one of the two, or pass x[None] to fit_batch with many starts in init."
        )
    restart_count = options.restarts or (model.restarts if has_automatic_start else 1)
    _validate_memory(model, layout, batch, restart_count, has_automatic_start)
    is_start_automatic = not init.keys() - hooks.get_known_values(model).keys()
    stages = _make_stages(model, layout, batch.column_count, options, is_start_automatic)
    if options.history:
        _validate_history_size(len(batch) * restart_count, layout, options.max_steps)

    settings = stages[-1].settings
    final = StoppingCriteria(float(options.tol), int(options.max_steps))
    waves = [Wave(restart_count, Origin.NEW, (final,))]
    if options.restarts is None and restart_count > 1:
        is_screened = final.tol > 0 and isinstance(settings.stop, Gap)
        waves = make_waves(model, restart_count, final, is_screened, bool(settings.accelerator))
    has_order = (
        not is_start_automatic
        or "labels" in batch.arrays
        or has_component_specific_prior(model, layout)
    )
    return FitPlan(
        model=model,
        batch=batch,
        layout=layout,
        options=options,
        init=init,
        sorts_components=not has_order,
        stages=stages,
        waves=waves,
        final=final,
    )


def _make_stages(
    model: Model, layout: Layout, column_count: int, options: FitOptions, is_start_automatic: bool
) -> list[Stage]:
    stop = resolve_stopping_rule(options.stop)
    settings = Settings(
        resolve_accelerator(options.accelerator, model, layout),
        stop,
        float(options.tol),
        np.array(options.max_steps, np.int32),
        make_newton_policy(model, layout, options.accelerator, stop, is_start_automatic),
    )
    provisional = settings.replace(is_provisional=True)
    stages = [Stage(model, settings, np.float64)]
    if fast_variant := hooks.get_fast_variant(model, column_count):
        stages.insert(0, Stage(fast_variant, provisional, np.float64))
    if np.dtype(options.dtype) == np.float32:
        stages.insert(0, Stage(fast_variant or model, provisional, np.float32))
    return stages


def _validate_memory(
    model: Model, layout: Layout, batch: Batch, restart_count: int, has_automatic_start: bool
) -> None:
    """Count the results, and what one dataset needs. Larger tasks have their own limit."""
    element_count = count_result_elements(len(batch), layout.size)
    element_count += restart_count * VECTORS_PER_RUN * layout.size
    row_count = int(batch.lengths.max())
    start_row_count = row_count if is_grouped(model) else min(row_count, MAX_UNSAMPLED_ROWS)
    # A start is at most as wide as the parameters, so a small problem needs no trace.
    if has_automatic_start and 8 * start_row_count * layout.size > get_memory_limit():
        element_count += start_row_count * get_start_width(model, batch.make_template())
    require_memory(
        element_count,
        f"{len(batch):,} fits of {layout.size:,} parameters, with {restart_count:,} starts each,",
        "Use fewer restarts, datasets, columns, levels or states.",
    )


def _validate_history_size(run_count: int, layout: Layout, max_steps: int) -> None:
    element_count = run_count * (max_steps + 1) * (layout.size + 2)
    if element_count > MAX_HISTORY_ELEMENTS:
        raise ValueError(
            f"history=True could need {element_count:,} numbers, and the limit is "
            f"{MAX_HISTORY_ELEMENTS:,}. Lower max_steps or restarts, or fit a smaller batch."
        )


def has_component_specific_prior(model: Model, layout: Layout) -> bool:
    """Return whether the prior changes when the components are permuted."""
    if not (field_priors := get_field_priors(model)) or not supports(model, SupportsRelabeling):
        return False
    entries = layout.unflatten(np.arange(layout.size))
    k = layout.shapes[0][0]
    # A rotation and a swap generate every permutation.
    for order in (np.roll(np.arange(k), 1), np.r_[np.arange(k)[1::-1], 2:k]):
        permuted = model.relabel(entries, jnp.asarray(order))
        for name, prior in field_priors.items():
            original = getattr(entries, name)
            indices = np.asarray(getattr(permuted, name)) - original.min()
            for setting in prior.get_mode_and_rows(original.shape):
                setting = np.broadcast_to(setting, original.shape)
                if (setting.ravel()[indices] != setting).any():
                    return True
    return False
