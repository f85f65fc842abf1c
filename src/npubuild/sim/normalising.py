"""Layer and instance normalisation of 8-bit values, in 64-bit integers."""

from collections.abc import Sequence
from math import isqrt, prod

import numpy as np

from npubuild.array import Array
from npubuild.sim.kernel import Kernel, Ranges, Site, Window
from npubuild.sim.numbers import Scaling


class Normalisation(Kernel):
    """With n values, (n x - sum) / sqrt(n * sum of squares - sum^2), to 16 bits of fraction."""

    LONGEST = 2**20
    ONE = 2**48  # of the root's reciprocal

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self.axes = tuple(axis for axis, reach in enumerate(site.layer.work.sources[0].reach) if reach.axis < 0)
        self.count = count = prod(site.shape()[axis] for axis in self.axes)
        epsilon = site.node["epsilon"] * (count / float(site.sources[0].scale)) ** 2
        # The root is taken of as large a number as fits, so that its rounding does not matter.
        self.zoom = 1 << max(0, (62 - int(count**2 * 2**14 + epsilon).bit_length()) // 2)
        self.epsilon = min(2**62, max(1, round(epsilon * self.zoom**2)))
        gains, *biases = (np.abs(site.sources[i].decode(it)).max() for i, it in site.constants.items())
        unit = max(float(gains), float(max(biases, default=0)) / 2**10, 1e-30) / 2**30
        self._units = unit * 2**16, unit
        self.scaling = Scaling(unit, 2**41, site.results[0])

    def parameter(self, index: int, stored: Array) -> Array:
        """The gain or the bias, in fixed point."""
        real = self.site.sources[index].decode(stored).astype(float)
        return np.asarray(np.rint(real / self._units[index - 1]), np.int64)

    def run(self, windows: Sequence[Window], wanted: Ranges) -> list[Array]:
        values = windows[0].values.astype(np.int64)
        total, squares = (it.sum(self.axes, keepdims=True) for it in (values, values * values))
        root = np.vectorize(isqrt, [np.int64])((self.count * squares - total * total) * self.zoom**2 + self.epsilon)
        normal = (self.count * values - total) * self.zoom * (self.ONE // root) >> 32
        trailing = [1] * len(self.axes) * (self.site.node.op == "InstanceNormalization")
        gain, *bias = (
            self.parameter(index, it.values).reshape(*it.values.shape, *trailing)
            for index, it in enumerate(windows[1:], 1)
        )
        return [self.scaling(normal * gain + sum(bias))]
