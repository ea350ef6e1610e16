"""Any of XLA's scatters in one simple form: row i of the terms goes to row `rows[i]` of a table.

XLA's form has windows, batches and five tuples of axes. Here each axis of the operand is either *whole*, if every
window covers all of it, or *indexed*. The indexed axes number the table's rows, and the whole ones its columns. The
code is in NumPy's style, so that it serves JAX's arrays and simulated ones.
"""

from __future__ import annotations

import math
from typing import Any

from fpsim.jax.jaxprs import Equation


class ScatterRows:
    """The form of one scatter equation. `windows` has the size of a window along each axis of the operand."""

    def __init__(self, equation: Equation) -> None:
        self._axes = axes = equation.params["dimension_numbers"]
        self._clips = getattr(equation.params["mode"], "name", None) == "CLIP"
        self._shape, _, self._updates = (tuple(atom.aval.shape) for atom in equation.invars[:3])
        flat = {*axes.inserted_window_dims, *axes.operand_batching_dims}
        spanned = [axis for axis in range(len(self._shape)) if axis not in flat]
        # For an axis of the operand, the axis of the updates that runs along it.
        self._along = dict(zip(spanned, axes.update_window_dims, strict=True))
        self.windows = [self._updates[self._along[a]] if a in self._along else 1 for a in range(len(self._shape))]
        whole = [axis for axis in spanned if self.windows[axis] == self._shape[axis]]
        self._indexed = [axis for axis in range(len(self._shape)) if axis not in whole]
        self._table_axes = [*self._indexed, *whole]
        columns = [self._along[axis] for axis in whole]
        self._term_axes = [axis for axis in range(len(self._updates)) if axis not in columns] + columns
        self._terms_shape = [1 if axis in columns else size for axis, size in enumerate(self._updates)]
        self.height = math.prod(self._shape[axis] for axis in self._indexed)
        self.width = math.prod(self._shape[axis] for axis in whole)

    def table(self, operand: Any) -> Any:
        return operand.transpose(self._table_axes).reshape(self.height, self.width)

    def restored(self, table: Any) -> Any:
        """A table in the operand's shape."""
        back = sorted(range(len(self._shape)), key=self._table_axes.__getitem__)
        return table.reshape([self._shape[axis] for axis in self._table_axes]).transpose(back)

    def terms(self, updates: Any) -> Any:
        return updates.transpose(self._term_axes).reshape(math.prod(self._terms_shape), self.width)

    def rows(self, indices: Any, xp: Any) -> Any:
        """Each term's row, from 64-bit indices. It is `height` if the term's window is out of bounds and is dropped."""
        axes, rank = self._axes, len(self._updates)
        scattered = [axis for axis in range(rank) if axis not in axes.update_window_dims]
        batches = dict(zip(axes.operand_batching_dims, axes.scatter_indices_batching_dims, strict=True))

        def counting(axis: int) -> Any:
            return xp.arange(self._updates[axis]).reshape([-1 if each == axis else 1 for each in range(rank)])

        starts, inside = dict.fromkeys(self._indexed, 0), True
        for column, axis in enumerate(axes.scatter_dims_to_operand_dims):
            start = indices[..., column].reshape([self._updates[a] if a in scattered else 1 for a in range(rank)])
            starts[axis] = xp.clip(start, 0, self._shape[axis] - self.windows[axis])
            inside = inside & (self._clips | (starts[axis] == start))
        rows = xp.zeros(self._terms_shape, indices.dtype)
        for axis in self._indexed:
            along = scattered[batches[axis]] if axis in batches else self._along.get(axis)
            rows = rows * self._shape[axis] + starts[axis] + (0 if along is None else counting(along))
        return xp.where(inside, rows, self.height).reshape(-1)
