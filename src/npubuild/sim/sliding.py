"""Windows that slide over a plane, and the pools."""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import product
from math import prod

import numpy as np

from npubuild.array import Array
from npubuild.legalize.describe import windows_of
from npubuild.sim.kernel import Kernel, Ranges, Site, Window
from npubuild.sim.numbers import Scaling, cast


def taps(site: Site, window: Window, wanted: Ranges, fill: float) -> Iterator[Array]:
    """For each tap in turn, the value under it at every wanted position."""
    choices = []
    for axis, (count, stride, dilation, pad) in enumerate(windows_of(site.graph, site.node), 2):
        start, span = wanted[axis].start * stride - pad, (len(wanted[axis]) - 1) * stride + 1
        window = window.along(axis, range(start, start + span + (count - 1) * dilation), site.shape()[axis], fill)
        choices.append([slice(tap * dilation, tap * dilation + span, stride) for tap in range(count)])
    return (window.values[:, :, *slices] for slices in product(*choices))


class MaxPool(Kernel):
    def run(self, windows: Sequence[Window], wanted: Ranges) -> list[Array]:
        source = self.site.sources[0]
        lowest = source.encoding.bounds[0] if source.encoding else -np.inf
        return [cast(source, self.site.results[0])(reduce(np.maximum, taps(self.site, windows[0], wanted, lowest)))]


class AveragePool(Kernel):
    def __init__(self, site: Site) -> None:
        super().__init__(site)
        node, sizes, self.counts = site.node, site.shape()[2:], []
        for axis, (count, stride, dilation, pad) in enumerate(windows_of(site.graph, node)):
            read = np.arange(site.layer.work.space[2 + axis])[:, None] * stride - pad + np.arange(count) * dilation
            low, high = (-pad, node["pads"][len(sizes) + axis]) if node["count_include_pad"] else (0, 0)
            self.counts.append(((read >= low) & (read < sizes[axis] + high)).sum(1))
        most, source = prod(node["kernel_shape"]), site.sources[0]
        units = source.scale / np.arange(most + 1).clip(min=1)
        self.by_count = Scaling(units, most * source.largest, site.results[0], bits=site.sum_bits)

    def run(self, windows: Sequence[Window], wanted: Ranges) -> list[Array]:
        centred = windows[0]._replace(values=self.site.sources[0].centred(windows[0].values))
        counts = reduce(
            np.multiply.outer, (it[part.start : part.stop] for it, part in zip(self.counts, wanted[2:], strict=True))
        )
        sums = sum(taps(self.site, centred, wanted, 0))
        return [self.by_count(np.asarray(sums), self.by_count.multiplier[counts], self.by_count.shift[counts])]
