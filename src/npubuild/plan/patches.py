"""Chooses the layers to rewrite into patches, and the part of each tensor that a patch needs."""

from collections.abc import Iterator, Sequence
from itertools import pairwise, product
from math import prod
from typing import NamedTuple

from npubuild.errors import BuildError
from npubuild.ops.adaptations import Part, Patch, Patches
from npubuild.ops.geometry import Operand
from npubuild.ops.layers import Layer
from npubuild.plan.workload import Workload, held_bytes, last_reads

_GRIDS = [(2, 1), (3, 1), (2, 2), (4, 1), (3, 2), (3, 3), (4, 3), (4, 4), (6, 6)]
_MOST_EXTRA_MACS = 0.25
_NEARLY_AS_LOW = 1.05
_LONGEST_RUN = 48
_LOCAL = {
    "convolution",
    "max_pool",
    "average_pool",
    "table",
    "add",
    "multiply",
    "prelu",
    "float",
    "concat",
    "transpose",
}


class _Choice(NamedTuple):
    peak: int
    extra_macs: float
    layers: Sequence[Layer]
    outputs: list[str]
    grid: tuple[int, int]


def choose_patches(workload: Workload, grid: tuple[int, int] | None) -> Patches:
    """Among runs of layers around the peak: the least extra work that comes close to the lowest peak."""
    search = _Search(workload)
    choices = [it for it in search.choices([grid] if grid else _GRIDS) if grid or it.extra_macs <= _MOST_EXTRA_MACS]
    lowest = min((it.peak for it in choices), default=search.peak)
    if lowest >= search.peak:
        raise BuildError(
            f"patches: they cannot lower the peak, which is at layer '{search.busiest.name}'. "
            "They take convolutions, pools and element-wise layers on feature maps. Set patches=null."
        )
    best = min(
        (it for it in choices if it.peak <= min(_NEARLY_AS_LOW * lowest, search.peak - 1)), key=lambda it: it.extra_macs
    )
    cells = product(range(best.grid[0]), range(best.grid[1]))
    patches = [search.patch(best.layers, best.outputs, best.grid, cell) for cell in cells]
    planes = {name: tuple(workload.planes[name]) for name in patches[0].made}
    return Patches([layer.name for layer in best.layers], best.grid, planes, patches, round(best.extra_macs, 4))


class _Search:
    def __init__(self, workload: Workload) -> None:
        self._workload, self._layers = workload, workload.layers
        self._last, self._sizes = last_reads(self._layers, workload), held_bytes(workload)
        self._before, self._during, live = [], [], sum(self._sizes[name] for name in workload.inputs.values())
        for index, layer in enumerate(self._layers):
            self._before.append(live)
            self._during.append(live := live + sum(self._sizes[name] for name in layer.outputs))
            live -= sum(self._sizes[name] for name in (*layer.inputs, *layer.outputs) if self._last[name] == index)
        self.peak = max(self._during)
        self.busiest = self._layers[self._during.index(self.peak)]
        self._macs = max(1, sum(layer.macs for layer in self._layers))

    def choices(self, grids: Sequence[tuple[int, int]]) -> Iterator[_Choice]:
        start = middle = self._layers.index(self.busiest)
        while start and middle - start < _LONGEST_RUN // 2 and self._is_local(self._layers[start - 1]):
            start -= 1
        for stop in range(middle + 1, min(start + _LONGEST_RUN, len(self._layers)) + 1):
            if not self._is_local(self._layers[stop - 1]):
                break
            run = self._layers[start:stop]
            outputs = [name for layer in run for name in layer.outputs if self._last[name] >= stop]
            made = sum(self._sizes[name] for name in outputs)
            rest = max([0, *self._during[:start], *self._during[stop:]])
            for grid in grids:
                if all(side >= count for name in outputs for side, count in zip(self._sides(name), grid, strict=True)):
                    patches = [self.patch(run, outputs, grid, cell) for cell in product(*map(range, grid))]
                    if not all(
                        start < stop for patch in patches for part in patch.made.values() for start, stop in part
                    ):
                        continue
                    inside = self._before[start] + made + max(self._working_set(run, patch) for patch in patches)
                    macs = sum(
                        it.macs * (sum(self._share(it.outputs[0], patch) for patch in patches) - 1) for it in run
                    )
                    yield _Choice(max(rest, inside, 2 * made), macs / self._macs, run, outputs, grid)

    def patch(self, run: Sequence[Layer], outputs: list[str], grid: tuple[int, int], cell: tuple[int, ...]) -> Patch:
        shares = {
            name: tuple(
                list(pairwise(side * index // count for index in range(count + 1)))[place]
                for side, count, place in zip(self._sides(name), grid, cell, strict=True)
            )
            for name in outputs
        }
        made, reads = dict(shares), dict[str, dict[str, Part]]()
        for layer in reversed(run):
            result, planes = layer.work.results[0], self._workload.planes
            box = [(0, size) for size in layer.work.space]
            for axis, side in zip(planes[result.name], made.setdefault(result.name, ((0, 0), (0, 0))), strict=True):
                box[axis] = side
            reads[layer.name] = needs = {}
            for source in self._maps(layer):
                ranges = source.within(box)
                needs[source.name] = part = tuple(
                    (ranges[axis].start, ranges[axis].stop) for axis in planes[source.name]
                )
                made[source.name] = _hull(part, made.get(source.name, part))
        return Patch(made, reads, shares)

    def _maps(self, layer: Layer) -> list[Operand]:
        """The sources that are cut with the result; the others are the same at every pixel."""
        plane = self._workload.planes.get(layer.outputs[0], ())
        return [it for it in layer.work.sources if any(reach.axis in plane for reach in it.reach)]

    def _is_local(self, layer: Layer) -> bool:
        work, planes = layer.work, self._workload.planes
        plane = planes.get(layer.outputs[0])
        if (
            layer.fallback
            or work.kernel not in _LOCAL
            or not work.space
            or not plane
            or layer.op in ("Cast", "DequantizeLinear", "QuantizeLinear")
        ):
            return False
        if any(work.results[0].reach[axis].axis != axis for axis in plane):
            return False
        return all(
            it.name in planes
            and (work.planar or [it.reach[axis][:4] for axis in planes[it.name]] == [(axis, 1, 0, 0) for axis in plane])
            for it in self._maps(layer)
        )

    def _sides(self, name: str) -> list[int]:
        return [self._workload.shapes[name][axis] for axis in self._workload.planes[name]]

    def _share(self, name: str, patch: Patch) -> float:
        return prod(stop - start for start, stop in patch.made[name]) / prod(self._sides(name))

    def _working_set(self, run: Sequence[Layer], patch: Patch) -> int:
        last = {name: index for index, layer in enumerate(run) for name in layer.inputs}
        live: dict[str, float] = {}
        peak = 0.0
        for index, layer in enumerate(run):
            live |= {
                it: self._workload.laid(it).bytes * self._share(it, patch)
                for it in (*layer.inputs, *layer.outputs)
                if it in patch.made
            }
            peak = max(peak, sum(live.values()))
            live = {name: size for name, size in live.items() if last.get(name, index) > index}
        return round(peak)


def _hull(first: Part, second: Part) -> Part:
    return tuple((min(a[0], b[0]), max(a[1], b[1])) for a, b in zip(first, second, strict=True))
