"""`Predictor`: a model as a step of Ray Data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnxjit.api.feeds import retyped
from onnxjit.api.options import SessionOptions
from onnxjit.api.state import state_of
from onnxjit.errors import InvalidArgument
from onnxjit.execution.device_configs import Provider
from onnxjit.plan.interface import Port
from onnxjit.plan.records import Array
from onnxjit.ray.workers import open_session


class Predictor:
    """For `dataset.map_batches(Predictor, fn_constructor_args=(model,))`.

    It feeds the columns that are named like the model's inputs, adds one for each output, or each
    of `outputs`, and keeps the others. `model` is a session, or anything that a session takes.
    """

    def __init__(
        self,
        model: Any,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        outputs: Sequence[str] | None = None,
    ) -> None:
        self.session = open_session(model, sess_options, providers, provider_options)
        self._outputs = list(
            state_of(self.session).check_names(outputs) or state_of(self.session).output_names
        )

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(batch, Mapping):
            raise InvalidArgument(
                f"A batch must be a dict of arrays, not {type(batch)}. Use batch_format='numpy'."
            )
        interface = state_of(self.session).interface
        ports = [x for x in (*interface.inputs, *interface.overridable) if x.name in batch]
        if missing := [x.name for x in interface.inputs if x.name not in batch] or not ports:
            raise InvalidArgument(
                f"The model needs the columns {missing}, and the batch has {list(batch)}."
            )
        if taken := [name for name in self._outputs if name in batch]:
            raise InvalidArgument(
                f"The outputs {taken} would replace columns of the batch. Rename those columns."
            )
        columns = {port: batch[port.name] for port in ports}
        count, groups = len(batch[ports[0].name]), _groups(columns)
        results = zip(*(self._run(columns, rows) for rows in groups), strict=True)
        added = (_in_order(parts, groups, count) for parts in results)
        return {**batch, **dict(zip(self._outputs, added, strict=False))}

    def _run(self, columns: Mapping[Port, Any], rows: Sequence[int]) -> list[Any]:
        feed = {port.name: _tensor(port, column, rows) for port, column in columns.items()}
        results = self.session.run(self._outputs, feed)
        for name, result in zip(self._outputs, results, strict=True):
            shape = (len(result),) if isinstance(result, list) else np.shape(result)
            if shape[:1] != (len(rows),):
                raise InvalidArgument(
                    f"Output {name!r} has the shape {list(shape)}, and so no value for each of "
                    f"{len(rows)} rows. Choose others with outputs=[...]."
                )
        return results


def _is_dense(column: Any) -> bool:
    return isinstance(column, np.ndarray) and (column.ndim > 1 or column.dtype != object)


def _groups(columns: Mapping[Port, Any]) -> list[list[int]]:
    """Groups the rows by shape. Each group runs together, so nothing needs padding."""
    rows = range(len(next(iter(columns.values()))))
    if any(port.shape and port.shape[0] == 1 for port in columns):
        return [[row] for row in rows]
    ragged = [column for column in columns.values() if not _is_dense(column)]
    groups: dict[object, list[int]] = {}
    for row in rows:
        groups.setdefault(tuple(np.shape(column[row]) for column in ragged), []).append(row)
    return list(groups.values())


def _tensor(port: Port, column: Any, rows: Sequence[int]) -> Array:
    """Ray makes 64 bits of Python's numbers, so they take the input's type, as lists do."""
    if _is_dense(column):
        array = column if len(rows) == len(column) else column[rows]
    elif any(column[row] is None for row in rows):
        raise InvalidArgument(f"The column {port.name!r} has a missing value.")
    else:
        array = np.array([column[row] for row in rows], object if port.dtype == object else None)
    if port.dtype is not None and array.dtype != port.dtype and array.dtype.kind in "biuf":
        if (typed := retyped(array, port.dtype)) is None:
            raise InvalidArgument(f"The column {port.name!r} has values that are no {port.type}.")
        return typed
    return np.asarray(array)


def _in_order(parts: Sequence[Any], groups: Sequence[Sequence[int]], count: int) -> Any:
    if len(parts) == 1:
        return parts[0]
    if all(isinstance(x, np.ndarray) and x.shape[1:] == parts[0].shape[1:] for x in parts):
        return np.concatenate(parts)[np.argsort(np.concatenate(groups))]
    column = np.empty(count, object)
    for rows, part in zip(groups, parts, strict=True):
        for row, value in zip(rows, part, strict=True):
            column[row] = value
    return column
