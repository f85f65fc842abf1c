"""Exact rewrites that keep a node on the NPU.

Each takes a node that broke a rule, adds nodes that compute the same, and returns the tensor
that they make; or None if the node is not its case.
"""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from npubuild.graph.builder import Builder
from npubuild.graph.ir import Node
from npubuild.graph.patterns import clamp_bounds, scalar
from npubuild.legalize import resampling

Rewrite = Callable[[Builder, Node], str | None]


def keep_argmax_axis(b: Builder, node: Node) -> str | None:
    """Views the input so that the axis is the channel axis, keeps it, and drops it afterwards."""
    if node.op != "ArgMax":
        return None
    shape = b.graph.shape(node.inputs[0])
    axis = node["axis"] % len(shape)
    after = shape[axis + 1 :]
    x = node.inputs[0]
    if prod(shape[:axis]) > 1:
        after = shape[:axis] + after
        x = b.transpose(x, [axis, *(other for other in range(len(shape)) if other != axis)])
    x = b.reshape(x, [1, shape[axis], prod(after[:-1]), prod(after[-1:])])
    labels = b.add("ArgMax", x, axis=1, keepdims=1, select_last_index=node["select_last_index"])
    return b.reshape(labels, b.graph.shape(node.outputs[0]))


def softmax_on_last_axis(b: Builder, node: Node) -> str | None:
    if node.op != "Softmax":
        return None
    rank = len(b.graph.shape(node.inputs[0]))
    axis = node["axis"] % rank
    order = [*(other for other in range(rank) if other != axis), axis]
    return b.transpose(b.add("Softmax", b.transpose(node.inputs[0], order), axis=-1), np.argsort(order).tolist())


def subtract_as_add(b: Builder, node: Node) -> str | None:
    if node.op not in ("Sub", "Neg"):
        return None
    last = node.inputs[-1]
    negated = b.constant(-b.graph.constants[last]) if last in b.graph.constants else None
    if negated is None and b.graph.is_float(last):
        negated = b.add("Mul", last, b.constant(-1))
    return negated if negated is None or node.op == "Neg" else b.add("Add", negated, node.inputs[0])


def clip_from_zero(b: Builder, node: Node) -> str | None:
    low, high = (clamp_bounds(b.graph, node) if node.op == "Clip" else None) or (0, 0)
    if not low or not np.isfinite([low, high]).all():
        return None
    shifted = b.add("Clip", b.add("Add", node.inputs[0], b.constant(-low)), b.constant(0), b.constant(high - low))
    return b.add("Add", shifted, b.constant(low))


def power_as_product(b: Builder, node: Node) -> str | None:
    exponent = scalar(b.graph, node.inputs[1]) if node.op == "Pow" else None
    if exponent not in (2, 3) or b.graph.shape(node.inputs[0]) != b.graph.shape(node.outputs[0]):
        return None
    square = b.add("Mul", node.inputs[0], node.inputs[0])
    return square if exponent == 2 else b.add("Mul", square, node.inputs[0])


def divide_as_multiply(b: Builder, node: Node) -> str | None:
    divisor = b.graph.constants.get(node.inputs[1]) if node.op == "Div" else None
    if divisor is None or divisor.dtype != np.float32 or not divisor.all():
        return None
    return b.add("Mul", node.inputs[0], b.constant(1 / divisor))


def norm_as_convolution(b: Builder, node: Node) -> str | None:
    """Import has left batch norm a plain scale and bias."""
    shape = b.graph.shape(node.inputs[0])
    if node.op != "BatchNormalization" or b.graph.variables(node) != node.inputs[:1]:
        return None
    planes = node.inputs[0] if len(shape) == 4 else b.reshape(node.inputs[0], [*shape[:2], 1, prod(shape[2:])])
    weights = b.constant(b.graph.constants[node.inputs[1]].reshape(-1, 1, 1, 1), role="weights")
    window: dict[str, Any] = {"kernel_shape": [1, 1], "strides": [1, 1], "pads": [0] * 4}
    return b.reshape(b.add("Conv", planes, weights, node.inputs[2], group=shape[1], **window), shape)


def gather_as_slice(b: Builder, node: Node) -> str | None:
    indices = b.graph.constants.get(node.inputs[1]) if node.op == "Gather" else None
    if indices is None or not indices.size:
        return None
    axis = node["axis"] % len(b.graph.shape(node.inputs[0]))
    positions = indices.ravel() % b.graph.shape(node.inputs[0])[axis]
    if (np.diff(positions) != 1).any():
        return None
    part = b.slice(node.inputs[0], axis, int(positions[0]), int(positions[-1]) + 1)
    return b.reshape(part, b.graph.shape(node.outputs[0]))


def slice_one_axis_at_a_time(b: Builder, node: Node) -> str | None:
    if node.op != "Slice" or b.graph.variables(node) != node.inputs[:1]:
        return None
    x, starts = node.inputs[0], b.graph.constants[node.inputs[1]]
    axes = b.graph.constants.get(node.input(3), np.arange(len(starts)))
    if len(starts) < 2 or np.any(b.graph.constants.get(node.input(4), 1) != 1):
        return None
    for axis, start, stop in zip(
        axes.tolist(), starts.tolist(), b.graph.constants[node.inputs[2]].tolist(), strict=True
    ):
        if b.graph.shape(x)[axis] != b.graph.shape(node.outputs[0])[axis]:
            x = b.slice(x, axis, start, stop)
    return x if x != node.inputs[0] else None


def edge_pad_as_concat(b: Builder, node: Node) -> str | None:
    amounts = b.graph.constants.get(node.input(1)) if node.op == "Pad" else None
    if amounts is None or node["mode"] != "edge" or node.input(3) or (amounts < 0).any() or not amounts.any():
        return None
    x = node.inputs[0]
    for axis, (before, after) in enumerate(amounts.reshape(2, -1).T.tolist()):
        x = resampling.repeat_edge(b, x, axis, before, after)
    return x


def expand_as_add(b: Builder, node: Node) -> str | None:
    if node.op != "Expand" or not b.graph.is_float(node.inputs[0]):
        return None
    after = b.graph.shape(node.outputs[0])
    before = ((1,) * len(after) + b.graph.shape(node.inputs[0]))[-len(after) :]
    zeros = np.zeros([1 if old == new else new for old, new in zip(before, after, strict=True)])
    return b.add("Add", node.inputs[0], b.constant(zeros))


def convolution_in_two_dimensions(b: Builder, node: Node) -> str | None:
    weights = _conv_weights(b, node)
    if weights is None or weights.ndim != 3:
        return None
    batch, channels, width = b.graph.shape(node.inputs[0])
    rows = b.reshape(node.inputs[0], [batch, channels, 1, width])
    (left, right), stride, dilation = node["pads"], node["strides"][0], (node["dilations"] or [1])[0]
    window: dict[str, Any] = {
        "kernel_shape": [1, weights.shape[2]],
        "strides": [stride] * 2,
        "dilations": [dilation] * 2,
    }
    planar = b.constant(weights[:, :, None], role="weights")
    result = b.add("Conv", rows, planar, *node.inputs[2:], group=node["group"], pads=[0, left, 0, right], **window)
    return b.reshape(result, b.graph.shape(node.outputs[0]))


def grow_depthwise_kernel(b: Builder, node: Node) -> str | None:
    """Surrounds the kernel with zeros to make it square and odd."""
    weights = _conv_weights(b, node)
    if weights is None or weights.ndim != 4 or node["group"] == 1:
        return None
    size = max(3, *weights.shape[2:]) | 1
    extra = size - np.array(weights.shape[2:])
    if not extra.any():
        return None
    margins = np.array([extra // 2, extra - extra // 2])
    pads = np.array(node["pads"]) + (margins * (node["dilations"] or 1)).ravel()
    grown = b.constant(np.pad(weights, [(0, 0), (0, 0), *margins.T.tolist()]), role="weights")
    attributes: dict[str, Any] = node.attributes | {"kernel_shape": [size, size], "pads": pads.tolist()}
    return b.add("Conv", node.inputs[0], grown, *node.inputs[2:], **attributes)


def stride_as_space_to_depth(b: Builder, node: Node) -> str | None:
    """Moves each stride-by-stride block into the channels, after which the kernel steps by one."""
    weights = _conv_weights(b, node)
    if weights is None or weights.ndim != 4 or node["group"] > 1 or max(node["dilations"] or [1]) > 1:
        return None
    stride = node["strides"][0]
    if stride == 1 or node["strides"] != [stride, stride]:
        return None
    x, kernel = node.inputs[0], -(-np.array(weights.shape[2:]) // stride)
    needed = (kernel + b.graph.shape(node.outputs[0])[2:] - 1) * stride
    before = np.array(node["pads"][:2])
    after = needed - before - b.graph.shape(x)[2:]
    if before.any() or (after > 0).any():
        x = b.add("Pad", x, b.integers([0, 0, *before, 0, 0, *after.clip(min=0)]))
    for axis in np.flatnonzero(after < 0).tolist():
        x = b.slice(x, 2 + axis, 0, int(needed[axis]))
    grown = np.pad(weights, [(0, 0), (0, 0), *((0, extra) for extra in kernel * stride - weights.shape[2:])])
    blocks = grown.reshape(*weights.shape[:2], kernel[0], stride, kernel[1], stride).transpose(0, 3, 5, 1, 2, 4)
    folded = b.constant(blocks.reshape(len(weights), -1, *kernel), role="weights")
    x = b.add("SpaceToDepth", x, blocksize=stride)
    return b.add("Conv", x, folded, *node.inputs[2:], kernel_shape=kernel.tolist(), strides=[1, 1], pads=[0] * 4)


def _conv_weights(b: Builder, node: Node) -> np.ndarray | None:
    return b.graph.constants.get(node.inputs[1]) if node.op == "Conv" else None


REWRITES: dict[str, Rewrite] = {
    rewrite.__name__: rewrite
    for rewrite in (
        resampling.resize_as_repeat,
        resampling.resize_as_convolution,
        resampling.resampling_as_matmuls,
        resampling.global_pool_as_matmul,
        resampling.global_pool_as_convolution,
        resampling.mean_as_matmul,
        resampling.max_pool_as_chain,
        keep_argmax_axis,
        clip_from_zero,
        power_as_product,
        divide_as_multiply,
        norm_as_convolution,
        softmax_on_last_axis,
        subtract_as_add,
        gather_as_slice,
        slice_one_axis_at_a_time,
        edge_pad_as_concat,
        expand_as_add,
        convolution_in_two_dimensions,
        grow_depthwise_kernel,
        stride_as_space_to_depth,
    )
}
