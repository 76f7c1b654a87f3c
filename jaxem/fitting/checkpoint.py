"""A directory that stores the outcome of each finished task, so that a batch can resume.

docs/scale.md describes the format.
"""

import hashlib
import re
from collections.abc import Iterator, Mapping
from os import PathLike
from pathlib import Path

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxem.core.model import Model
from jaxem.core.node import Node
from jaxem.core.status import has_usable_estimate
from jaxem.core.validation_issue import ValidationIssue
from jaxem.fitting.outcome import Outcome, build_history_tables, split_history_tables
from jaxem.fitting.plan import FitPlan
from jaxem.fitting.reproduction import reproduce_fits
from jaxem.inputs.batch import Batch
from jaxem.inputs.batch_view import BatchView
from jaxem.inputs.transfers import download
from jaxem.inputs.tree_utils import index_tree
from jaxem.results.npz_io import OPTIONAL_COUNT_KEYS, read_arrays, write_arrays
from jaxem.runtime.bucketing import group_by_length
from jaxem.runtime.tiles import split_indices

FORMAT_VERSION = 2
_MANIFEST_NAME = "jaxem-job.npz"
_FORMAT_1_PREFIX, _RESULT_PREFIX = "jaxem-pool-", "jaxem-results-"
# These keys are part of both formats. A field of `Outcome` must keep its stored key.
_NUMERIC_KEYS = (
    "point",
    "objective",
    "log_prior",
    "status",
    "n_steps",
    "n_evaluations",
    "n_observations",
)
_RELATIVE_TOLERANCE = 1e-8  # of an objective, on data that the hash has shown to be identical
_ELEMENTS_PER_HASH_UPDATE = 2**20
_DAMAGED_FILE_REMEDY = "Delete it, and its datasets will be fitted again."


class Checkpoint:
    """The finished datasets of `plan`. The constructor raises ValueError for another call's."""

    def __init__(self, directory: str | PathLike[str], plan: FitPlan) -> None:
        self._directory, self._plan = Path(directory).expanduser(), plan
        self._options_hash = _hash_options(plan)
        self._directory.mkdir(parents=True, exist_ok=True)
        self._paths = [
            path
            for prefix in (_FORMAT_1_PREFIX, _RESULT_PREFIX)
            for path in sorted(self._directory.glob(f"{prefix}*.npz"))
        ]
        self._validate_manifest()
        self._path_indices = np.full(len(plan.batch), -1)  # the file that holds each dataset
        for path_index, path in enumerate(self._paths):
            indices, outcome = self._read_results(path)
            is_reproduced = self._verify_objectives(indices, outcome)
            if path.name.startswith(_FORMAT_1_PREFIX):  # whose options may have differed
                indices = indices[is_reproduced]
            self._path_indices[indices] = path_index

    def is_finished(self, indices: np.ndarray) -> np.ndarray:
        return self._path_indices[indices] >= 0

    def load(self, indices: np.ndarray) -> Iterator[tuple[np.ndarray, Outcome]]:
        """Yield the finished datasets among `indices` with their outcomes, file by file."""
        finished = indices[self.is_finished(indices)]
        for path_index in np.unique(self._path_indices[finished]):
            stored_indices, outcome = self._read_results(self._paths[path_index])
            requested = finished[self._path_indices[finished] == path_index]
            yield index_tree((stored_indices, outcome), np.isin(stored_indices, requested))

    def store(self, indices: np.ndarray, outcome: Outcome) -> None:
        column_names = self._plan.batch.metadata.columns
        messages = [issue.format(column_names) if issue else "" for issue in outcome.issues]
        keys = _NUMERIC_KEYS + OPTIONAL_COUNT_KEYS
        arrays: dict[str, ArrayLike] = {key: getattr(outcome, key) for key in keys}
        arrays |= {"ids": indices, "issues": np.array(messages), "options": self._options_hash}
        if outcome.history is not None:
            arrays["history"] = np.concatenate(outcome.history)
        name = hashlib.sha256(indices.astype("i8").tobytes()).hexdigest()[:24]
        write_arrays(self._directory / f"{_RESULT_PREFIX}{name}.npz", arrays)

    def _validate_manifest(self) -> None:
        path = self._directory / _MANIFEST_NAME
        if not path.exists():
            if self._paths:
                raise ValueError(
                    f"checkpoint {self._directory} has lost {path.name}. Use a new directory."
                )
            data_hash = _hash_data(self._plan.batch, self._plan.model, FORMAT_VERSION)
            manifest = {"versions": str(FORMAT_VERSION), "data": data_hash}
            write_arrays(path, manifest | {"options": self._options_hash})
            return
        stored = {key: str(x) for key, x in read_arrays(path, "Use a new directory.").items()}
        if (version := stored.get("versions")) not in ("1", str(FORMAT_VERSION)):
            raise ValueError(
                f"checkpoint {self._directory} has format {version}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade jaxem, or use a new directory."
            )
        if stored.get("data") != _hash_data(self._plan.batch, self._plan.model, int(version)):
            raise self._make_mismatch_error("data")
        # Format 1 hashed internal class names, so only `_verify_objectives` checks it.
        if version != "1" and stored.get("options") != self._options_hash:
            raise self._make_mismatch_error("options")

    def _make_mismatch_error(self, subject: str) -> ValueError:
        return ValueError(
            f"checkpoint {self._directory} was made with other {subject}. Repeat the original call "
            "to resume, or use a new directory."
        )

    def _read_results(self, path: Path) -> tuple[np.ndarray, Outcome]:
        arrays = read_arrays(path, _DAMAGED_FILE_REMEDY)
        indices, n_steps, history = arrays["ids"], arrays["n_steps"], None
        if path.name.startswith(_FORMAT_1_PREFIX):
            messages = arrays["faults"]
            if self._plan.options.history and "history 0" in arrays:
                history = _convert_format_1_history(arrays)
        elif arrays["options"] != self._options_hash:
            raise self._make_mismatch_error("options")
        else:
            messages = arrays["issues"]
            if "history" in arrays:
                history = split_history_tables(arrays["history"], n_steps)
        issues = np.array([ValidationIssue(x) if x else None for x in messages.tolist()], object)
        numbers = {key: arrays[key] for key in _NUMERIC_KEYS}
        numbers |= {key: arrays.get(key, 0 * n_steps) for key in OPTIONAL_COUNT_KEYS}
        return indices, Outcome(**numbers, issues=issues, history=history)

    def _verify_objectives(self, indices: np.ndarray, outcome: Outcome) -> np.ndarray:
        """Return a mask of the datasets whose stored objective the plan's model reproduces.

        A failed fit may be too ill-conditioned to reproduce. Any other difference means that the
        model or the prior is not the original one.
        """
        plan, is_usable = self._plan, has_usable_estimate(outcome.status)
        if not is_usable.any():
            return is_usable
        if outcome.point.shape[1] != plan.layout.size:
            raise self._make_mismatch_error("options: the model has other parameters")
        if plan.options.history and outcome.history is None:
            raise self._make_mismatch_error("options: it has no history")
        batch = BatchView.select(plan.batch, indices)
        actual = reproduce_fits(plan.model, plan.layout, batch, outcome.point)
        objective = actual.log_likelihood + actual.log_prior
        is_reproduced = actual.find_equal_totals(objective, outcome.objective, _RELATIVE_TOLERANCE)
        if (is_usable & np.isfinite(outcome.objective) & ~is_reproduced).any():
            raise self._make_mismatch_error(
                "options or model code: the model does not reproduce its objectives"
            )
        return is_reproduced


def _convert_format_1_history(arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    indices, steps, points, log_likelihood, q, objective = (
        arrays[f"history {i}"] for i in range(6)
    )
    rows = np.column_stack([points, objective, objective - log_likelihood, q])
    positions = np.searchsorted(arrays["ids"], indices)
    return build_history_tables(arrays["n_steps"], positions, steps, rows)


def _hash_data(batch: Batch, model: Model, version: int) -> str:
    """Format 1 hashed the datasets with their padding. Format 2 hashes their exact rows."""
    batch = batch.map_arrays(download)
    digest = hashlib.sha256(batch.resolution.tobytes())
    unit = model.unit if version == 1 else "dataset"
    for bucket_indices, row_count in group_by_length(batch.lengths, 1, unit):
        tile_size = max(_ELEMENTS_PER_HASH_UPDATE // (row_count * batch.column_count), 1)
        for indices in split_indices(bucket_indices, tile_size):
            for name, array in batch.read_tile(indices, row_count).arrays().items():
                digest.update(f"{name}{array.shape}".encode() + indices.tobytes())
                digest.update(array)
    return digest.hexdigest()


def _hash_options(plan: FitPlan) -> str:
    """Hash only what the user chose, so that a change of internal names keeps the hash."""
    options = plan.options
    choices = {
        "model": plan.model,
        "prior": plan.model.prior,
        "init": plan.init,
        "free": plan.layout.free,
        "restarts": options.restarts or plan.model.restarts,
        "has_default_restarts": options.restarts is None,
        "seed": options.seed,
        "tol": float(options.tol),
        "max_steps": options.max_steps,
        "accelerator": options.accelerator,
        "stop": options.stop,
        "history": bool(options.history),
        "dtype": np.dtype(options.dtype).name,
    }
    return hashlib.sha256(repr(_describe_value(choices)).encode()).hexdigest()


def _describe_value(value: object) -> object:
    """Return nested built-in values whose `repr` is the same in every process."""
    if isinstance(value, Node):
        is_built_in = type(value).__module__.startswith("jaxem.")
        attributes = value.get_arguments() if is_built_in else vars(value)
        settings = {name: x for name, x in attributes.items() if name != "_children"}
        return type(value).__qualname__, _describe_value(settings)
    if isinstance(value, Mapping):
        return [(name, _describe_value(value[name])) for name in sorted(value)]
    if isinstance(value, list | tuple):
        return [_describe_value(item) for item in value]
    if isinstance(value, np.generic):
        return repr(value.item())
    if isinstance(value, np.ndarray | jax.Array):
        return value.shape, hashlib.sha256(np.asarray(value).tobytes()).hexdigest()
    return re.sub(r"0x\w+", "", repr(value))  # a function's repr includes its address
