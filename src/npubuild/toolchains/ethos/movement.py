"""Layers that only move data, in TOSA."""

from collections.abc import Iterator
from math import prod

import numpy as np

from npubuild.ops.layers import Layer
from npubuild.toolchains.ethos.lowering import NHWC, Held, Lowering, in_order
from npubuild.toolchains.ethos.tosa import Value


def moved(b: Lowering, layer: Layer) -> Iterator[Held]:
    work, order = layer.work, b.order_for(layer)
    source, result, node = work.sources[0], work.results[0], b.device.kernels[layer.name].site.node
    if work.kernel == "reshape":
        yield Held(b.reshape(b.recoded(b.read(source), source, result), result.shape), tuple(range(len(result.shape))))
    elif work.kernel == "transpose":
        value, own = b.held[source.name]
        yield Held(b.recoded(value, source, result), tuple(source.reach[axis].axis for axis in own))
    elif work.kernel == "concat":
        parts = [b.recoded(b.read(it, order), it, result) for it in work.sources]
        yield Held(b.concat(parts, order.index(node["axis"] % len(order))), order)
    elif work.kernel in ("slice", "pad"):
        yield from _cropped_and_padded(b, layer)
    else:
        value, block = b.recoded(b.read(source, NHWC), source, result), node["blocksize"]
        _, _, width, depth = value.shape
        if node["mode"] == "CRD":
            value = _swapped(b, value, depth // block**2, block**2, 1)
        if node.op == "DepthToSpace":
            value = _swapped(b, value, width, block, depth // block)
        else:
            value = _swapped(b, value, block, width // block, depth * block)
        yield Held(b.reshape(value, in_order(result.shape, NHWC)), NHWC)


def _swapped(b: Lowering, value: Value, *last_three: int) -> Value:
    return b.transpose(b.reshape(value, [prod(value.shape) // prod(last_three), *last_three]), [0, 2, 1, 3])


def _cropped_and_padded(b: Lowering, layer: Layer) -> Iterator[Held]:
    work, order, source = layer.work, b.order_for(layer), layer.work.sources[0]
    for move in (it for it in work.moves if it.source == 0):
        result, counts = work.results[move.result], in_order(move.space, order)
        starts, steps = (in_order([getattr(it, key) for it in move.source_reach], order) for key in ("first", "step"))
        spans = [(count - 1) * step + 1 for count, step in zip(counts, steps, strict=True)]
        value = b.crop(b.read(source, order), starts, spans)
        for axis, step in enumerate(steps):
            value = _thinned(b, value, axis, step) if step > 1 else value
        value = b.recoded(value, source, result)
        if work.kernel == "pad":
            fill = int(b.device.forms[result.name].encode(np.array(work.fill, np.float32)))
            value = b.pad(
                value, in_order([it.first for it in move.result_reach], order), in_order(result.shape, order), fill
            )
        yield Held(value, order)


def _thinned(b: Lowering, value: Value, axis: int, step: int) -> Value:
    """TOSA's SLICE has no steps, so each step becomes a row, whose start is kept."""
    before, after, count = value.shape[:axis], value.shape[axis + 1 :], value.shape[axis] // step + 1
    value = b.pad(value, [0] * len(value.shape), [*before, count * step, *after], 0)
    rows = b.reshape(value, [prod(before), count, step * prod(after)])
    return b.reshape(b.crop(rows, [0] * 3, [prod(before), count, prod(after)]), [*before, count, *after])
