"""Integer kernels that combine tensors value by value, and softmax."""

from collections import ChainMap
from collections.abc import Sequence
from functools import reduce
from math import ceil, inf

import numpy as np

from npubuild.array import Array
from npubuild.graph.patterns import clamp_bounds, line_of
from npubuild.sim.kernel import Kernel, Ranges, Site, Window
from npubuild.sim.numbers import Scaling, fixed_point, rescale

_COMBINE = {"Add": np.add, "Sum": np.add, "Sub": np.subtract, "Max": np.maximum, "Min": np.minimum}


def _centred(site: Site, windows: Sequence[Window]) -> list[Array]:
    return [form.centred(it.values) for form, it in zip(site.sources, windows, strict=True)]


class Add(Kernel):
    """Brings its operands to one fine scale in 32 bits, as TOSA's lowering does."""

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        bound = sum(form.largest for form in site.sources)
        unit = max(form.scale for form in site.sources) / 2 ** min(19, 30 - bound.bit_length())
        self.inputs = [fixed_point(form.scale / unit) for form in site.sources]
        self.scaling = Scaling(unit, 2**30, site.results[0], site.clamp)

    def run(self, windows: Sequence[Window], wanted: Ranges) -> list[Array]:
        terms = (rescale(it, *factor) for it, factor in zip(_centred(self.site, windows), self.inputs, strict=True))
        return [self.scaling(reduce(_COMBINE[self.site.node.op], terms))]


class Multiply(Kernel):
    def __init__(self, site: Site) -> None:
        super().__init__(site)
        first, second = site.sources
        self.scaling = Scaling(first.scale * second.scale, first.largest * second.largest, site.results[0], site.clamp)

    def run(self, windows: Sequence[Window], wanted: Ranges) -> list[Array]:
        return [self.scaling(np.multiply(*_centred(self.site, windows)))]


class PRelu(Multiply):
    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self.positive = Scaling(site.sources[0].scale, site.sources[0].largest, site.results[0], site.clamp)

    def run(self, windows: Sequence[Window], wanted: Ranges) -> list[Array]:
        values, slopes = _centred(self.site, windows)
        return [np.where(values < 0, self.scaling(values * slopes), self.positive(values))]


class Linear(Kernel):
    """A clamp, or arithmetic with one constant, where a table is not at hand."""

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        source, line = site.sources[0], line_of(site.node, ChainMap(dict(site.scalars), site.graph.constants))
        assert line
        gain, offset = line
        clamp, unit = clamp_bounds(site.graph, site.nodes[-1]) or (-inf, inf), abs(gain) * float(source.scale)
        self.sign, self.offset, self.factor = -1 if gain < 0 else 1, 0, fixed_point(1)
        if offset or gain <= 0:  # in finer units, so that the offset is not rounded to a whole step
            fine = (unit * source.largest + abs(offset) or 1) / 2**27
            self.offset, self.factor, unit = round(offset / fine), fixed_point(unit / fine), fine
        self.scaling = Scaling(unit, 2**28, site.results[0], clamp)

    def run(self, windows: Sequence[Window], wanted: Ranges) -> list[Array]:
        term = rescale(self.site.sources[0].centred(windows[0].values), *self.factor)
        return [self.scaling(self.offset + self.sign * term)]


class Softmax(Kernel):
    """A table of exponentials for each byte of the distance from the maximum, times the reciprocal of their sum.

    All in 32 bits and with no division, because an Ethos-U55 has neither.
    """

    LONGEST = 2048  # beyond this, the table's rounding could add up to a step
    ONE = 2**30
    GUESS = (
        round(24 / 17 * ONE),
        round(8 / 17 * ONE),
    )  # 1 / m is near the first less m times the second, for m in [1, 2)
    REFINEMENTS = 2
    HIGH_BITS = 20

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        length, steps = site.shape()[site.node["axis"]], np.arange(256) * site.sources[0].scale
        bits = min(20, 30 - (length - 1).bit_length())
        site.constants[1] = np.rint(np.exp(-steps) * 2**bits).astype(np.int32)
        self.of_high_byte = None
        if site.sources[0].dtype.itemsize > 1:
            self.of_high_byte = np.rint(np.exp(-256 * steps) * 2**self.HIGH_BITS).astype(np.int32)
            self.slack += ceil(length / 2**bits / site.results[0].scale)
        self.scaling = Scaling(1 / self.ONE, self.ONE + 1, site.results[0])

    def run(self, windows: Sequence[Window], wanted: Ranges) -> list[Array]:
        def times(first: Array | int, second: Array) -> Array:
            return np.asarray((first * second + self.ONE // 2) >> 30)

        values, axis = windows[0].values.astype(np.int32), self.site.node["axis"]
        distance = values.max(axis, keepdims=True) - values
        weights = windows[1].values.take(distance & 255).astype(np.int64)
        if self.of_high_byte is not None:
            weights = rescale(weights, self.of_high_byte[distance >> 8], np.array(self.HIGH_BITS))
        total = weights.sum(axis, keepdims=True)
        lead = 31 - np.frexp(total)[1]
        total <<= lead
        reciprocal = self.GUESS[0] - times(self.GUESS[1], total)
        for _ in range(self.REFINEMENTS):
            reciprocal += times(reciprocal, self.ONE - times(total, reciprocal))
        return [self.scaling(times(weights << lead, reciprocal))]
