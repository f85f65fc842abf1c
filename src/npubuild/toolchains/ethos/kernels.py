"""Each layer in TOSA, with the constants and the arithmetic of the simulator's kernel."""

from collections.abc import Callable
from functools import reduce
from math import prod
from typing import Any

import numpy as np

from npubuild.array import Array
from npubuild.legalize.describe import windows_of
from npubuild.ops.layers import Layer
from npubuild.sim import axes, evaluated, pointwise, products, sliding
from npubuild.sim.numbers import Scaling, fixed_point
from npubuild.toolchains.ethos.lowering import NHWC, Held, Lowering, Order, in_order
from npubuild.toolchains.ethos.movement import moved
from npubuild.toolchains.ethos.tosa import LONGEST_AXIS, PLAIN_NAN, Value, sums_of
from npubuild.toolchains.lowering import Unsupported

_COMBINE = {"Add": "ADD", "Sum": "ADD", "Sub": "SUB", "Max": "MAXIMUM", "Min": "MINIMUM"}


def lower(b: Lowering, layer: Layer) -> None:
    kernel = b.device.kernels[layer.name]
    if layer.work.moves:
        b.held.update(zip(layer.outputs, moved(b, layer), strict=True))
    elif type(kernel) in _KERNELS:
        b.held[layer.outputs[0]] = _KERNELS[type(kernel)](b, kernel, layer)
    else:
        raise Unsupported("has no lowering")


def _ending_in(axis: int, rank: int) -> Order:
    return (*(other for other in range(rank) if other != axis % rank), axis % rank)


def _parameters(kernel: products.Product) -> tuple[Any, Any]:
    site, bias = kernel.site, kernel.site.index_of("bias")
    return site.sources[1].centred(site.constants[1], np.int16), 0 if bias is None else site.constants[bias]


def _convolution(b: Lowering, kernel: products.Convolution, layer: Layer) -> Held:
    node, shape, (filters, bias) = kernel.site.node, layer.work.results[0].shape, _parameters(kernel)
    windows = windows_of(kernel.site.graph, node)
    value, window = b.windowed(layer, windows, shape[2:])
    zero, groups, filters = b.zero(layer.work.sources[0]), node["group"], filters.transpose(NHWC)
    window["dilation"], plane = [it[2] for it in windows], in_order(shape, NHWC)[:3]
    if groups > 1 and filters.shape[3] == 1:
        filters = filters.transpose(1, 2, 0, 3).reshape(*filters.shape[1:3], groups, -1)
        sums = b.convolve("DEPTHWISE_CONV2D", value, zero, filters, bias, [*plane, shape[1]], **window)
        return Held(b.scaled(sums, kernel.scaling), NHWC)
    parts, depth, width = [], filters.shape[3], shape[1] // groups
    for group in range(groups):
        own = slice(group * width, (group + 1) * width)
        read = b.crop(value, [0, 0, 0, group * depth], [*value.shape[:3], depth])
        biases = np.broadcast_to(bias, shape[1])[own]
        sums = b.convolve("CONV2D", read, zero, filters[own], biases, [*plane, width], **window)
        parts.append(b.scaled(sums, kernel.scaling, by=own))
    return Held(b.concat(parts, 3), NHWC)


def _deconvolution(b: Lowering, kernel: products.Deconvolution, layer: Layer) -> Held:
    source, shape, (filters, bias) = layer.work.sources[0], layer.work.results[0].shape, _parameters(kernel)
    windows, margins = windows_of(kernel.site.graph, kernel.site.node), []
    for (taps, stride, _, pad), before, after in zip(windows, source.shape[2:], shape[2:], strict=True):
        margins += [-pad, after - (before - 1) * stride - taps + pad]
    window = {"out_pad": margins, "stride": [it[1] for it in windows]}
    value, filters = b.read(source, NHWC), filters.transpose(1, 2, 3, 0)
    sums = b.convolve("TRANSPOSE_CONV2D", value, b.zero(source), filters, bias, in_order(shape, NHWC), **window)
    return Held(b.scaled(sums, kernel.scaling), NHWC)


def _matmul(b: Lowering, kernel: products.MatMul, layer: Layer) -> Held:
    (first, second, *_), node, shape = layer.work.sources, kernel.site.node, layer.work.results[0].shape
    value, depth = b.read(first, (1, 0) if node["transA"] else None), layer.work.space[-1]
    if second.role == "weights":
        filters, bias = _parameters(kernel)
        filters, rows = (filters if node["transB"] else filters.T)[:, None, None], prod(shape[:-1])
        value, window = b.reshape(value, (1, rows, 1, depth)), {"pad": [0] * 4, "stride": [1, 1], "dilation": [1, 1]}
        sums = b.convolve("CONV2D", value, b.zero(first), filters, bias, (1, rows, 1, shape[-1]), **window)
    else:
        if prod(first.shape[:-2]) != (batch := prod(shape[:-2])) or prod(second.shape[:-2]) != batch:
            raise Unsupported("broadcasts its batch")
        other = b.reshape(b.read(second, (1, 0) if node["transB"] else None), (batch, depth, shape[-1]))
        inputs = [
            b.reshape(value, (batch, shape[-2], depth)),
            other,
            *(b.constant(b.zero(it), value.type) for it in (first, second)),
        ]
        sums = b.add("MATMUL", inputs, (batch, *shape[-2:]), sums_of(value))
    return Held(b.reshape(b.scaled(sums, kernel.scaling), shape), tuple(range(len(shape))))


def _max_pool(b: Lowering, kernel: sliding.MaxPool, layer: Layer) -> Held:
    source, result, node = layer.work.sources[0], layer.work.results[0], kernel.site.node
    value, window = b.windowed(layer, windows_of(kernel.site.graph, node), result.shape[2:])
    pooled = b.add(
        "MAX_POOL2D", [value], in_order(result.shape, NHWC), kernel=node["kernel_shape"], **window, **PLAIN_NAN
    )
    return Held(b.recoded(pooled, source, result), NHWC)


def _average_pool(b: Lowering, kernel: sliding.AveragePool, layer: Layer) -> Held:
    if any(np.ptp(it) for it in kernel.counts):
        raise Unsupported("averages fewer values at the border")
    sums = b.window_sums(layer, windows_of(kernel.site.graph, kernel.site.node), layer.work.results[0].shape[2:])
    return Held(b.scaled(sums, kernel.by_count, by=prod(int(it[0]) for it in kernel.counts)), NHWC)


def _reduction(b: Lowering, kernel: axes.Reduction, layer: Layer) -> Held:
    source, shape = layer.work.sources[0], layer.work.results[0].shape
    if kernel.combine is np.maximum:
        order = b.order_for(layer) if len(shape) == len(source.shape) else tuple(range(len(source.shape)))
        value = b.read(source, order)
        for axis in map(order.index, kernel.axes):
            kept = [1 if index == axis else size for index, size in enumerate(value.shape)]
            value = b.add("REDUCE_MAX", [value], kept, axis=axis, **PLAIN_NAN)
        order = order[: len(shape)]
        return Held(b.reshape(b.scaled(value, kernel.scaling, b.zero(source)), in_order(shape, order)), order)
    if kernel.combine is not np.add or len(source.shape) != 4 or set(kernel.axes) != {2, 3}:
        raise Unsupported("is no sum or mean over a plane")
    sums = b.window_sums(layer, [(size, 1, 1, 0) for size in source.shape[2:]], (1, 1))
    order = NHWC if len(shape) == 4 else (0, 1)
    return Held(b.reshape(b.scaled(sums, kernel.scaling), in_order(shape, order)), order)


def _add(b: Lowering, kernel: pointwise.Add, layer: Layer) -> Held:
    order, op = b.order_for(layer), _COMBINE[kernel.site.node.op]
    pairs = zip(layer.work.sources, kernel.inputs, strict=True)
    terms = [b.rescale(b.read(it, order), *factor, "INT32", (b.zero(it), 0)) for it, factor in pairs]
    combined = reduce(lambda *two: b.add(op, two, None, "", **(PLAIN_NAN if op.endswith("MUM") else {})), terms)
    return Held(b.scaled(combined, kernel.scaling), order)


def _multiply(b: Lowering, kernel: pointwise.Multiply, layer: Layer) -> Held:
    order = b.order_for(layer)
    first, second = (b.widen(b.read(it, order), b.zero(it)) for it in layer.work.sources)
    return Held(b.scaled(b.multiply(first, second), kernel.scaling), order)


def _prelu(b: Lowering, kernel: pointwise.PRelu, layer: Layer) -> Held:
    """Of the two halves, one is always zero."""
    order, form = b.order_for(layer), kernel.scaling.form
    value, slope = (b.widen(b.read(it, order), b.zero(it)) for it in layer.work.sources)
    below, above = (b.add(op, [value, b.filled(0, value)], None, "", **PLAIN_NAN) for op in ("MINIMUM", "MAXIMUM"))
    halves = [(b.multiply(below, slope), kernel.scaling), (above, kernel.positive)]
    both = b.add("ADD", [b.rescale(it, by.multiplier, by.shift, "INT32", (0, 0)) for it, by in halves])
    return Held(b.scaled(both, Scaling(form.scale, 2**30, form, kernel.site.clamp)), order)


def _linear(b: Lowering, kernel: pointwise.Linear, layer: Layer) -> Held:
    value, order = b.held[layer.inputs[0]]
    if kernel.offset or kernel.sign < 0 or kernel.factor != fixed_point(1):
        term = b.rescale(value, *kernel.factor, "INT32", (0, 0))
        return Held(
            b.scaled(b.add("ADD" if kernel.sign > 0 else "SUB", [b.filled(kernel.offset, term), term]), kernel.scaling),
            order,
        )
    return Held(b.scaled(value, kernel.scaling), order)


def _table(b: Lowering, kernel: evaluated.Table, layer: Layer) -> Held:
    """TOSA has no unsigned type, so an unsigned input or output is the same bytes, taken as signed."""
    value, order = b.held[layer.inputs[0]]
    if kernel.table.itemsize > 1:
        raise Unsupported("turns bytes into wider values")
    table = np.roll(kernel.table.view(np.int8), 128 * (kernel.site.sources[0].dtype.kind == "u"))
    idle = np.array_equal(table, np.arange(-128, 128))
    return Held(value if idle else b.add("TABLE", [value, b.constant(table)], value.shape), order)


def _interpolated(b: Lowering, kernel: evaluated.Interpolated, layer: Layer) -> Held:
    value, order = b.held[layer.inputs[0]]
    if np.abs(np.diff(kernel.knots)).max() >= 2**15:
        raise Unsupported("is too steep for a table")
    fine = b.add("TABLE", [value, b.constant(kernel.knots, "INT16")], value.shape, "INT32")
    return Held(b.rescale(fine, 2**30, 37, "INT16", (0, 0)), order)


def _looked_up(b: Lowering, table: Array, index: Value) -> Value:
    """An Ethos-U55 has only 8-bit tables, so each gives seven bits of the value."""
    digits = {low: b.add("TABLE", [index, b.constant(table >> low & 127)], index.shape) for low in (0, 7, 14)}
    return reduce(lambda *two: b.add("ADD", two), (b.widen(it, 0, 2**low) for low, it in digits.items()))


def _softmax(b: Lowering, kernel: pointwise.Softmax, layer: Layer) -> Held:
    rank = len(layer.work.space)
    order = _ending_in(kernel.site.node["axis"], rank)
    value = b.read(layer.work.sources[0], order)
    reduced = (*value.shape[:-1], 1)
    most = b.add("REDUCE_MAX", [value], reduced, axis=rank - 1, **PLAIN_NAN)
    distance, high = b.add("SUB", [b.widen(most), b.widen(value)]), None
    if kernel.of_high_byte is not None:
        index = b.rescale(b.add("SUB", [distance, b.filled(128, distance)]), 2**30, 38, "INT8", (0, -128))
        distance, high = b.add("SUB", [distance, b.widen(index, -128, 256)]), _looked_up(b, kernel.of_high_byte, index)
    weights = _looked_up(b, kernel.site.constants[1], b.rescale(distance, 2**30, 30, "INT8", (0, -128)))
    weights = b.multiply(weights, high, kernel.HIGH_BITS) if high else weights
    total = b.add("REDUCE_SUM", [weights], reduced, axis=rank - 1)
    lead = b.add("SUB", [b.add("CLZ", [total]), b.filled(1, total)])
    total, weights = (b.add("LOGICAL_LEFT_SHIFT", [it, lead]) for it in (total, weights))
    reciprocal = b.add(
        "SUB", [b.filled(kernel.GUESS[0], total), b.multiply(total, b.filled(kernel.GUESS[1], total), 30)]
    )
    for _ in range(kernel.REFINEMENTS):
        error = b.add("SUB", [b.filled(kernel.ONE, total), b.multiply(total, reciprocal, 30)])
        reciprocal = b.add("ADD", [reciprocal, b.multiply(reciprocal, error, 30)])
    return Held(b.scaled(b.multiply(weights, reciprocal, 30), kernel.scaling), order)


def _arg_max(b: Lowering, kernel: axes.ArgExtreme, layer: Layer) -> Held:
    source, shape = layer.work.sources[0], layer.work.results[0].shape
    value = b.read(source, _ending_in(kernel.site.node["axis"], len(source.shape)))

    def labels(rows: Value) -> Value:
        if rows.shape[0] > 1 and prod(rows.shape[:2]) > LONGEST_AXIS:
            return b.in_halves(rows, labels)
        return b.add("ARGMAX", [rows], rows.shape[:2], "INT32", axis=2, **PLAIN_NAN)

    width, depth = (1, *value.shape)[-2:]
    found = labels(b.reshape(value, (prod(shape) // width, width, depth)))
    return Held(b.reshape(found, shape), tuple(range(len(shape))))


def _resized(b: Lowering, layer: Layer, mode: str, *, centred: bool) -> Value:
    """`centred` is ONNX's half_pixel, whose positions count in halves of a result's pixel."""
    source, shape = layer.work.sources[0], layer.work.results[0].shape
    value, factor = b.read(source, NHWC), shape[-1] // source.shape[-1]
    scale, offset = ([2 * factor, 2], 1 - factor) if centred else ([factor, 1], 0)
    geometry = [b.sizes(it * 2) for it in (scale, [offset], [factor - 1])]
    kind = value.type if mode == "NEAREST" else sums_of(value)
    return b.add("RESIZE", [value, *geometry], in_order(shape, NHWC), kind, mode=mode)


def _repeat(b: Lowering, kernel: axes.Select, layer: Layer) -> Held:
    source, result = layer.work.sources[0], layer.work.results[0]
    factor = result.shape[-1] // source.shape[-1] or 1
    if set(kernel.picks) != {2, 3} or not all(
        np.array_equal(it, np.arange(source.shape[axis]).repeat(factor)) for axis, it in kernel.picks.items()
    ):
        raise Unsupported("does more than repeat pixels")
    return Held(b.recoded(_resized(b, layer, "NEAREST", centred=True), source, result), NHWC)


def _bilinear(b: Lowering, kernel: axes.Resample, layer: Layer) -> Held:
    source, result = layer.work.sources[0], layer.work.results[0]
    if not kernel.site.sources[0].same_as(kernel.site.results[0]):
        raise Unsupported("changes its encoding, which Vela cannot do in a linear Resize")
    centred = kernel.site.node["coordinate_transformation_mode"] != "asymmetric"
    sums = _resized(b, layer, "BILINEAR", centred=centred)
    shift = 2 * ((result.shape[-1] // source.shape[-1]).bit_length() - 1 + centred)
    return Held(
        b.rescale(sums, *fixed_point(2.0**-shift, kernel.site.sum_bits), b.held[source.name].value.type, (0, 0)), NHWC
    )


_KERNELS: dict[type, Callable[[Lowering, Any, Layer], Held]] = {
    products.Convolution: _convolution,
    products.Deconvolution: _deconvolution,
    axes.ArgExtreme: _arg_max,
    axes.Resample: _bilinear,
    pointwise.PRelu: _prelu,
    pointwise.Linear: _linear,
    evaluated.Interpolated: _interpolated,
    products.MatMul: _matmul,
    sliding.MaxPool: _max_pool,
    sliding.AveragePool: _average_pool,
    axes.Reduction: _reduction,
    axes.Select: _repeat,
    pointwise.Add: _add,
    pointwise.Multiply: _multiply,
    pointwise.Softmax: _softmax,
    evaluated.Table: _table,
}
