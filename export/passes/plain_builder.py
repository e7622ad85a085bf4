"""Building a graph in which every tensor has the shape (1, a, b, c).

NCNN has no batch axis, and OpenCV 4 and NPU compilers handle few operators at other ranks. So a
tensor's shape is only a label here, and each operator reshapes its inputs to four dimensions.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import onnx_ir as ir

from cdpm.export.graph import Operand, add_node, get_static_shape

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Tensor:
    data: ir.Value | np.ndarray
    """A value or a constant, of any shape with the same elements in the same order."""
    shape: Shape

    @classmethod
    def from_array(cls, array: Any) -> "Tensor":
        return cls(np.asarray(array), np.shape(array))


class PlainBuilder:
    def __init__(self, graph: ir.Graph) -> None:
        self.graph = graph
        self._views: dict[tuple[ir.Value, Shape], ir.Value] = {}

    def add_node(
        self, op_type: str, inputs: Sequence[Operand], shape: Shape, **attributes: Any
    ) -> ir.Value:
        """Append a node whose output is a float tensor of `shape`."""
        name = f"{op_type.lower()}_{len(self.graph)}"
        output = add_node(self.graph, op_type, inputs, name, **attributes)
        output.shape, output.dtype = ir.Shape(shape), ir.DataType.FLOAT
        return output

    def get_view(self, tensor: Tensor, shape: Shape) -> ir.Value | np.ndarray:
        data = tensor.data
        if isinstance(data, np.ndarray):
            return data.reshape(shape).astype(np.float32)
        if get_static_shape(data) == shape:
            return data
        if (data, shape) not in self._views:
            self._views[data, shape] = self.add_node("Reshape", [data, np.array(shape)], shape)
        return self._views[data, shape]

    def add_unary(self, op_type: str, tensor: Tensor, *bounds: float, **attributes: Any) -> Tensor:
        assert isinstance(tensor.data, ir.Value)
        inputs: list[Operand] = [tensor.data, *map(np.float32, bounds)]
        shape = get_static_shape(tensor.data)
        return Tensor(self.add_node(op_type, inputs, shape, **attributes), tensor.shape)

    def add_binary(self, op_type: str, left: Tensor | float, right: Tensor | float) -> Tensor:
        """Apply an elementwise operator, with NumPy's broadcasting."""
        operands = [x if isinstance(x, Tensor) else Tensor.from_array(x) for x in (left, right)]
        shape = np.broadcast_shapes(*(x.shape for x in operands))
        if all(isinstance(x.data, np.ndarray) for x in operands):
            function: Any = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply}[op_type]
            return Tensor.from_array(function(*(self.get_view(x, x.shape) for x in operands)))
        if isinstance(operands[0].data, np.ndarray):  # Runtimes expect a constant on the right.
            if op_type == "Sub":
                return self.add_binary("Add", self.add_binary("Mul", right, -1.0), left)
            if op_type in ("Add", "Mul", "Min", "Max"):
                operands.reverse()
        if isinstance(operands[1].data, np.ndarray) and math.prod(operands[0].shape) < math.prod(
            shape
        ):
            # If both operands are broadcast, onnx2tf may transpose the constant to fit the other.
            constant = operands[1].data.reshape(operands[1].shape)
            operands[1] = Tensor.from_array(np.broadcast_to(constant, shape))
        aligned_shapes = [(1,) * (len(shape) - len(x.shape)) + x.shape for x in operands]
        if not _is_plain(shape):
            # Drop the axes of size 1, and merge neighbors that are broadcast in the same way.
            axes = [sizes for sizes in zip(*aligned_shapes, strict=True) if max(sizes) > 1]
            if len(axes) > 3:
                runs = groupby(axes, lambda sizes: [size == 1 for size in sizes])
                axes = [tuple(np.prod(list(run), 0).tolist()) for _, run in runs]
            aligned_shapes = [_pad_shape([sizes[index] for sizes in axes]) for index in (0, 1)]
        inputs = [self.get_view(x, view) for x, view in zip(operands, aligned_shapes, strict=True)]
        inputs = [x.reshape(()) if isinstance(x, np.ndarray) and x.size == 1 else x for x in inputs]
        return Tensor(self.add_node(op_type, inputs, np.broadcast_shapes(*aligned_shapes)), shape)

    def reduce_axes(self, op_type: str, tensor: Tensor, axes: Sequence[int]) -> Tensor:
        """Apply ReduceMean or ReduceMax, keeping the reduced axes."""
        for axis in (axis for axis in axes if tensor.shape[axis] > 1):
            view, view_axis = _isolate_axis(tensor.shape, axis)
            inputs, shape = [self.get_view(tensor, view)], _resize_axis(view, view_axis, 1)
            output = self.add_node(op_type, inputs, shape, axes=[view_axis], keepdims=1)
            tensor = Tensor(output, _resize_axis(tensor.shape, axis, 1))
        return tensor

    def add_concat(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        if len(tensors) == 1:
            return tensors[0]
        size = sum(tensor.shape[axis] for tensor in tensors)
        shape = _resize_axis(tensors[0].shape, axis, size)
        view, view_axis = _isolate_axis(shape, axis)
        inputs = [self.get_view(x, _resize_axis(view, view_axis, x.shape[axis])) for x in tensors]
        return Tensor(self.add_node("Concat", inputs, view, axis=view_axis), shape)

    def take_indices(self, tensor: Tensor, indices: Sequence[int], axis: int) -> Tensor:
        """Select constant `indices` along `axis`: a Slice if they are consecutive."""
        start, index_count = indices[0], len(indices)
        if list(indices) != list(range(start, start + index_count)):
            return self.select_one_hot(
                tensor, Tensor.from_array(np.eye(tensor.shape[axis])[indices]), axis
            )
        if index_count == tensor.shape[axis]:
            return tensor
        view, view_axis = _isolate_axis(tensor.shape, axis)
        bounds = np.array([[start], [start + index_count], [view_axis], [1]])
        inputs = [self.get_view(tensor, view), *bounds]
        output = self.add_node("Slice", inputs, _resize_axis(view, view_axis, index_count))
        return Tensor(output, _resize_axis(tensor.shape, axis, index_count))

    def select_one_hot(self, tensor: Tensor, one_hot: Tensor, axis: int) -> Tensor:
        """Select along `axis` with the rows of the (count, size) matrix `one_hot`."""
        outer_size, inner_size = math.prod(tensor.shape[:axis]), math.prod(tensor.shape[axis + 1 :])
        product = self.add_matmul(
            one_hot, Tensor(tensor.data, (outer_size, tensor.shape[axis], inner_size))
        )
        return Tensor(product.data, _resize_axis(tensor.shape, axis, one_hot.shape[0]))

    def add_matmul(self, left: Tensor, right: Tensor) -> Tensor:
        if math.prod(right.shape[:-2]) == 1:  # One matrix for all rows.
            shape = (*left.shape[:-1], right.shape[-1])
            left = Tensor(left.data, (math.prod(left.shape[:-1]), left.shape[-1]))
            right = Tensor(right.data, right.shape[-2:])
        else:
            batch_shape = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
            shape = (*batch_shape, left.shape[-2], right.shape[-1])
            left, right = (
                self.expand_tensor(x, (*batch_shape, *x.shape[-2:])) for x in (left, right)
            )
        views = [(1, math.prod(x.shape[:-2]), *x.shape[-2:]) for x in (left, right)]
        inputs = [self.get_view(left, views[0]), self.get_view(right, views[1])]
        return Tensor(self.add_node("MatMul", inputs, (*views[0][:3], shape[-1])), shape)

    def expand_tensor(self, tensor: Tensor, shape: Shape) -> Tensor:
        if math.prod(shape) == math.prod(tensor.shape):
            return Tensor(tensor.data, shape)
        return self.add_binary("Add", tensor, Tensor.from_array(np.zeros(shape)))

    def transpose_tensor(self, tensor: Tensor, permutation: Sequence[int]) -> Tensor:
        shape = tuple(tensor.shape[axis] for axis in permutation)
        if _is_plain(tensor.shape) and permutation[0] == 0:
            runs = [[axis] for axis in permutation[1:]]
        else:  # Axes that stay neighbors move as one.
            axes = [axis for axis, size in enumerate(tensor.shape) if size > 1]
            permuted_axes = enumerate(axis for axis in permutation if axis in axes)
            axis_groups = groupby(permuted_axes, lambda pair: pair[0] - axes.index(pair[1]))
            runs = [[axis for _, axis in run] for _, run in axis_groups]
        if runs == sorted(runs):
            return Tensor(tensor.data, shape)
        view = _pad_shape([math.prod(tensor.shape[axis] for axis in run) for run in sorted(runs)])
        offset = len(view) - len(runs)
        order = [*range(offset), *(offset + sorted(runs).index(run) for run in runs)]
        inputs, output_view = [self.get_view(tensor, view)], tuple(view[axis] for axis in order)
        return Tensor(self.add_node("Transpose", inputs, output_view, perm=order), shape)


def _is_plain(shape: Shape) -> bool:
    return len(shape) == 4 and shape[0] == 1


def _pad_shape(sizes: Sequence[int]) -> Shape:
    """Prefix a batch axis, and as many other axes of size 1 as make four dimensions."""
    return (1,) * max(1, 4 - len(sizes)) + tuple(sizes)


def _resize_axis(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _isolate_axis(shape: Shape, axis: int) -> tuple[Shape, int]:
    """Return a 4-D view of `shape` in which `axis` is still one axis, and its index there."""
    if _is_plain(shape) and axis > 0:
        return shape, axis
    outer_size, inner_size = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    return (
        ((1, 1, outer_size, shape[axis]), 3)
        if inner_size == 1
        else ((1, outer_size, shape[axis], inner_size), 2)
    )
