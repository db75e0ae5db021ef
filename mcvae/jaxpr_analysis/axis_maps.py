"""Maps an axis of a primitive's operand to an axis of its outputs.

Each function takes (eqn, operand index, axis). It returns the output axis whose entry i depends
on entry i of `axis` only, or None if the primitive computes across `axis`.
"""

from collections.abc import Callable, Container, Sequence
from typing import Any

from jax.core import ShapedArray
from jax.extend.core import JaxprEqn
from jax.ref import AbstractRef

AxisMap = Callable[[JaxprEqn, int, int], int | None]
ARRAY_TYPES = (ShapedArray, AbstractRef)


def get_shape(variable: Any) -> tuple[int, ...]:
    """Returns the shape of a jaxpr's `variable`, or () for a non-array type such as a token."""
    return variable.aval.shape if isinstance(variable.aval, ARRAY_TYPES) else ()


def map_elementwise(eqn: JaxprEqn, operand: int, axis: int) -> int | None:
    return axis


def map_same_length(eqn: JaxprEqn, operand: int, axis: int) -> int | None:
    """Maps `axis` for a primitive, such as `slice`, that resizes every axis that it acts on."""
    length = get_shape(eqn.invars[operand])[axis]
    return axis if all(get_shape(x)[axis : axis + 1] == (length,) for x in eqn.outvars) else None


def make_axis_map(get_active_axes: Callable[[Any, int], Container[int]]) -> AxisMap:
    """Returns the map of a primitive that acts along `get_active_axes(params, rank)`."""

    def map_axis(eqn: JaxprEqn, operand: int, axis: int) -> int | None:
        is_active = axis in get_active_axes(eqn.params, len(get_shape(eqn.invars[operand])))
        return None if is_active else map_same_length(eqn, operand, axis)

    return map_axis


def remove_axes(axis: int, removed_axes: Sequence[int]) -> int | None:
    """Returns the index of `axis` once `removed_axes` are deleted, or None if it is one of them."""
    return None if axis in removed_axes else axis - sum(other < axis for other in removed_axes)


def map_window(eqn: JaxprEqn, operand: int, axis: int) -> int | None:
    sizes = (eqn.params[name][axis] for name in ("window_dimensions", "window_strides"))
    is_active = any(size > 1 for size in sizes) or any(eqn.params["padding"][axis])
    return None if is_active else map_same_length(eqn, operand, axis)


def map_dot_general(eqn: JaxprEqn, operand: int, axis: int) -> int | None:
    contracted, batch = eqn.params["dimension_numbers"]
    if axis in batch[operand]:
        return batch[operand].index(axis)
    free_axis = remove_axes(axis, (*contracted[operand], *batch[operand]))
    offset = len(get_shape(eqn.invars[0])) - len(contracted[0]) if operand else len(batch[0])
    return None if free_axis is None else offset + free_axis


def map_product(eqn: JaxprEqn, operand: int, axis: int) -> int | None:
    (options,) = eqn.params.values()
    return None if axis == options.axes[operand] else operand


def map_convolution(eqn: JaxprEqn, operand: int, axis: int) -> int | None:
    numbers = eqn.params["dimension_numbers"]
    is_batch_axis = operand == 0 and axis == numbers.lhs_spec[0]
    return numbers.out_spec[0] if is_batch_axis and eqn.params["batch_group_count"] == 1 else None


def map_triangular_solve(eqn: JaxprEqn, operand: int, axis: int) -> int | None:
    rank = len(get_shape(eqn.invars[operand]))
    right_hand_side_axis = rank - 1 if eqn.params["left_side"] else rank - 2
    return axis if axis < rank - 2 or (operand, axis) == (1, right_hand_side_axis) else None


def map_gather(eqn: JaxprEqn, operand: int, axis: int) -> int | None:
    numbers, rank = eqn.params["dimension_numbers"], len(get_shape(eqn.outvars[0]))
    if operand == 0 and axis not in numbers.operand_batching_dims:
        index = remove_axes(axis, (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims))
        is_full_slice = eqn.params["slice_sizes"][axis] == get_shape(eqn.invars[0])[axis]
        return numbers.offset_dims[index] if is_full_slice and index is not None else None
    if operand == 0:
        axis = numbers.start_indices_batching_dims[numbers.operand_batching_dims.index(axis)]
    index_axes = [other for other in range(rank) if other not in numbers.offset_dims]
    return index_axes[axis] if axis < len(index_axes) else None


def map_scatter(eqn: JaxprEqn, operand: int, axis: int) -> int | None:
    numbers, shape = eqn.params["dimension_numbers"], get_shape(eqn.invars[0])
    if operand == 0:
        return axis
    if operand == 2 and axis in numbers.update_window_dims:
        unit_axes = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
        window_axes = [other for other in range(len(shape)) if other not in unit_axes]
        output_axis = window_axes[numbers.update_window_dims.index(axis)]
        return output_axis if shape[output_axis] == get_shape(eqn.invars[2])[axis] else None
    index_axis = remove_axes(axis, numbers.update_window_dims) if operand == 2 else axis
    pairs = zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    return dict(pairs).get(index_axis)
