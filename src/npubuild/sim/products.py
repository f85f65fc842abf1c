"""Convolutions and matrix products. Their sums are made by BLAS, in a float type that holds them exactly."""

from collections.abc import Sequence
from itertools import product
from math import prod

import numpy as np
from numpy.typing import DTypeLike

from npubuild.array import Array
from npubuild.legalize.describe import windows_of
from npubuild.quant.weights import by_channels
from npubuild.sim.kernel import Ranges, Site, Summing, Window
from npubuild.sim.numbers import Scaling
from npubuild.sim.sliding import taps

_VALUES_AT_ONCE = 2**19  # of the unfolded input or of the sums, so that they stay in the cache


class Product(Summing):
    def __init__(self, site: Site) -> None:
        super().__init__(site)
        (data, weights), work = site.sources[:2], site.layer.work
        self._bias, self._multiplier = site.index_of("bias"), site.index_of("multiplier")
        self._trailing = 0 if work.kernel == "matmul" else len(site.shape()) - 2
        bound = float(data.largest * weights.largest * work.space[-1])
        if self._multiplier is not None:
            bound = data.largest * np.abs(by_channels(site.node, site.constants[1]), dtype=float).sum((2, 3)).max()
        self.float_type: DTypeLike = np.float32 if data.encoding and bound < 2**24 else np.float64
        self.bound = bound + (0 if self._bias is None else np.abs(site.constants[self._bias], dtype=float).max())
        unit = data.scale * weights.scale
        if self._multiplier is not None:
            unit = np.broadcast_to(unit, site.shape(self._multiplier))
        self.scaling = Scaling(unit, self.bound if data.encoding else 1, site.results[0], site.clamp, site.sum_bits)
        if self._multiplier is not None:
            site.constants |= {self._multiplier: self.scaling.multiplier, self._multiplier + 1: self.scaling.shift}

    def operand(self, windows: Sequence[Window], index: int) -> Array:
        return self.site.sources[index].centred(windows[index].values, self.float_type)

    def finish(self, sums: Array, windows: Sequence[Window]) -> Array:
        sums = np.asarray(sums, np.int64 if self.site.sources[0].encoding else float)
        by_channel = [it.values.reshape(-1, *[1] * self._trailing) for it in windows[2:]]
        if self._bias is not None:
            sums += by_channel.pop(0).astype(sums.dtype)
        return self.scaling(sums, *by_channel)


class MatMul(Product):
    def partial(self, windows: Sequence[Window], wanted: Ranges) -> Array:
        first, second, node = self.operand(windows, 0), self.operand(windows, 1), self.site.node
        return np.asarray((first.T if node["transA"] else first) @ (second.T if node["transB"] else second))


class Convolution(Product):
    def unfold(self, window: Window, wanted: Ranges, fill: float) -> Array:
        """Image-to-row: [batch, channels * taps, *plane]."""
        stacked = np.stack(list(taps(self.site, window, wanted, fill)), axis=2)
        return stacked.reshape(len(stacked), -1, *stacked.shape[3:])

    def partial(self, windows: Sequence[Window], wanted: Ranges) -> Array:
        return self._sums(windows, self.operand(windows, 1), wanted)

    def run(self, windows: Sequence[Window], wanted: Ranges) -> list[Array]:
        data, weights = windows[0], self.operand(windows, 1)
        depth = max(len(wanted[1]), data.values.shape[1] * prod(weights.shape[2:]))
        step = len(wanted[2]) if data.unfolded else max(1, _VALUES_AT_ONCE // (depth * prod(map(len, wanted[3:]))))
        bands = (
            [*wanted[:2], wanted[2][start : start + step], *wanted[3:]] for start in range(0, len(wanted[2]), step)
        )
        return [np.concatenate([self.finish(self._sums(windows, weights, band), windows) for band in bands], axis=2)]

    def _sums(self, windows: Sequence[Window], weights: Array, wanted: Ranges) -> Array:
        form, data = self.site.sources[0], windows[0]
        rows = form.centred(data.values if data.unfolded else self.unfold(data, wanted, form.zero), self.float_type)
        groups = rows.shape[1] // weights[0].size
        sums = weights.reshape(groups, len(weights) // groups, -1) @ rows.reshape(
            len(rows), groups, weights[0].size, -1
        )
        return np.asarray(sums.reshape([*map(len, wanted)]))


class Deconvolution(Product):
    def partial(self, windows: Sequence[Window], wanted: Ranges) -> Array:
        """Each tap adds to the outputs that it reaches."""
        site, weights, choices = self.site, self.operand(windows, 1), []
        data = windows[0]._replace(values=self.operand(windows, 0))
        for axis, (count, stride, dilation, pad) in enumerate(windows_of(site.graph, site.node), 2):
            firsts = [(tap * dilation - pad - wanted[axis].start) % stride for tap in range(count)]
            sources = [
                (wanted[axis].start + first + pad - tap * dilation) // stride for tap, first in enumerate(firsts)
            ]
            choices.append(
                [
                    (tap, slice(first, None, stride), range(source, source + len(wanted[axis][first::stride])))
                    for tap, (first, source) in enumerate(zip(firsts, sources, strict=True))
                ]
            )
        sums, groups = np.zeros([*map(len, wanted)], self.float_type), len(wanted[1]) // weights.shape[1]
        for choice in product(*choices):
            tap, reached, needed = zip(*choice, strict=True)
            if all(needed):
                part = data
                for axis, indices in enumerate(needed, 2):
                    part = part.along(axis, indices, site.shape()[axis])
                matrix = weights[:, :, *tap].reshape(groups, -1, weights.shape[1]).swapaxes(1, 2)
                added = matrix @ part.values.reshape(len(sums), groups, matrix.shape[2], -1)
                sums[:, :, *reached] += added.reshape(*sums.shape[:2], *map(len, needed))
        return sums
