"""Replacing long datasets by a few weighted rows with the same likelihood, where a model can."""

from dataclasses import replace

import numpy as np

from jaxem.core.capabilities import SupportsCondensing, require_capability, supports
from jaxem.core.data import Data, is_valid_weight
from jaxem.core.model import Model
from jaxem.inputs.batch import Batch
from jaxem.inputs.parsing import parse_data
from jaxem.inputs.transfers import find_device
from jaxem.inputs.tree_utils import concatenate_trees, index_tree
from jaxem.inputs.validation import find_issues

_MIN_ROWS = 4096  # below this, condensing costs more than it saves
_CHUNK_ROWS = 2**18


def condense_batch(model: Model, batch: Batch) -> Batch:
    can_condense = supports(model, SupportsCondensing)
    if not can_condense or batch.arrays.keys() - {"values", "weights"}:
        return batch
    if find_device(batch.arrays):  # a model condenses in NumPy
        return batch
    long_indices = np.flatnonzero(batch.lengths >= _MIN_ROWS).tolist()
    condensed = {i: _condense_dataset(model, batch.get_dataset(i)) for i in long_indices}
    if not any(condensed.values()):
        return batch
    datasets = [condensed.get(i) or batch.get_dataset(i) for i in range(len(batch))]
    result = parse_data(model, datasets, True, batch.metadata)
    return replace(result, batched=batch.batched, resolution=batch.resolution, keys=batch.keys)


def _condense_dataset(model: Model, data: Data) -> Data | None:
    condense, parts = require_capability(model, SupportsCondensing).condense, []
    for start in range(0, len(data.values), _CHUNK_ROWS):
        chunk = index_tree(data, np.s_[start : start + _CHUNK_ROWS])
        weights = np.ones(len(chunk.values)) if chunk.weights is None else chunk.weights
        if not (is_valid_weight(weights).all() and weights.any()):
            return None
        if (part := condense(Data(chunk.values, weights.astype(float)))) is None:
            return None
        parts.append(Data(part.values, part.weights))
    result = concatenate_trees(parts)
    # Invalid data stay uncondensed, so that the error names a row that the user passed.
    return None if find_issues(model, index_tree(result, None))[0] else result
