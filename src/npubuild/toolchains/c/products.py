"""C for convolutions and matrix products.

Both forms vectorise, because the weights are stored in the order of the innermost loop. That runs along a dot product
where one is long enough, and otherwise over a block of output channels.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np

from npubuild.array import Array
from npubuild.legalize.describe import windows_of
from npubuild.plan.layout import round_up
from npubuild.plan.program import Command
from npubuild.sim.kernel import Site
from npubuild.sim.products import Product
from npubuild.toolchains.c.code import (
    Code,
    Index,
    flat_index,
    following,
    grouped,
    outermost_first,
    plus,
    row_axis_of,
    times,
)

_WIDEST_BLOCK = 96
_SHORTEST_DOT, _VECTOR = 16, 16  # values
_MOST_GATHERED = 1024  # values on the stack
_MOST_DOTS = 8  # at once, each in a register


@contextmanager
def sliding(code: Code, site: Site, result: Sequence[Index]) -> Iterator[tuple[list[Index], list[Index]]]:
    """Loops over the taps that fall inside the source. Yields their indices, and the place under them."""
    taps: list[Index] = []
    places: list[Index] = []
    with ExitStack() as stack:
        for axis, (count, stride, dilation, pad) in enumerate(windows_of(site.graph, site.node), 2):
            size, name = site.shape()[axis], f"at{axis}"
            taps.append(tap := stack.enter_context(code.loop(f"tap{axis}", count)))
            if site.node.op == "ConvTranspose":
                code.line(f"const int32_t {name} = {plus(result[axis], times(tap, -dilation), pad)};")
                stack.enter_context(
                    code.block(f"if ({name} >= 0 && {name} % {stride} == 0 && {name} / {stride} < {size})")
                )
                places.append(f"{name} / {stride}")
                continue
            place = plus(times(result[axis], stride), times(tap, dilation), -pad)
            if pad or (site.layer.work.results[0].shape[axis] - 1) * stride + (count - 1) * dilation >= size:
                code.line(f"const int32_t {name} = {place};")
                stack.enter_context(code.block(f"if ({name} >= 0 && {name} < {size})"))
                place = name
            places.append(place)
        yield taps, places


def _filters(site: Site) -> Array:
    """[outputs, *taps, depth], centred."""
    weights, node = site.sources[1].centred(site.constants[1], np.int16), site.node
    if node.op == "ConvTranspose":
        by_group = weights.reshape(node["group"], -1, *weights.shape[1:]).swapaxes(1, 2)
        weights = by_group.reshape(-1, *by_group.shape[2:])
    weights = np.moveaxis(weights, 1, -1) if "Conv" in node.op else weights if node["transB"] else weights.T
    return weights.astype(np.int8) if np.array_equal(weights.astype(np.int8), weights) else weights


def product(code: Code, kernel: Product, command: Command, paced: int | None) -> None:
    site, target = kernel.site, command.targets[0]
    if site.index_of("weights") is None:
        return _of_two_tensors(code, kernel, command, paced)
    layer = _Weighted(code, kernel, command, row_axis_of(target, paced))
    dense = layer.groups == 1 and layer.row != layer.channel and site.sources[0].largest < 2**15
    return layer.by_dots() if dense and _SHORTEST_DOT <= layer.filters[0].size <= _MOST_GATHERED else layer.by_lanes()


class _Weighted:
    def __init__(self, code: Code, kernel: Product, command: Command, row: int | None) -> None:
        self.code, self.kernel, self.site, self.row = code, kernel, kernel.site, row
        self.source, self.target = command.sources[0], command.targets[0]
        self.filters, self.convolves = _filters(kernel.site), "Conv" in kernel.site.node.op
        self.channel = 1 if self.convolves else len(self.target.shape) - 1
        self.groups = kernel.site.node["group"] if self.convolves else 1
        self.outer = [axis for axis in outermost_first(self.target) if axis != self.channel]
        self.total = "int32_t" if kernel.bound < 2**31 else "int64_t"

    def by_dots(self) -> None:
        """Gathers what a few neighbouring results read, and multiplies each filter with all of them in one pass."""
        code, shape, size = self.code, self.target.shape, self.filters[0].size
        length = round_up(size, _VECTOR)
        along = next((axis for axis in reversed(self.outer) if axis != self.row and shape[axis] > 1), self.outer[0])
        extent = 1 if along == self.row else shape[along]
        dots = max(it for it in range(1, min(_MOST_DOTS, _MOST_GATHERED // length) + 1) if extent % it == 0)
        padded = np.pad(self.filters.reshape(-1, size), [(0, 0), (0, length - size)])
        weights = code.constants.add("weights", padded)
        with (
            code.loops("i", shape, [it for it in self.outer if it != along or it == self.row], self.row) as corner,
            code.loop("first", extent, dots) as first,
        ):

            def place(dot: Index, lane: Index = 0) -> list[Index]:
                moved = {along: plus(corner[along], first, dot), self.channel: lane}
                return [moved.get(*it) for it in enumerate(corner)]

            gaps = length > size or (self.convolves and not _covers(self.site))
            code.line(f"int16_t values[{dots}][{length}]{' = {{0}}' * gaps};")
            with code.loop("dot", dots) as dot, self._terms(place(dot)) as (term, read):
                at = flat_index(term, self.filters.shape[1:])
                code.line(f"values[{dot}][{at}] = (int16_t){code.centred(self.source, read)};")
            with code.loop("lane", len(padded)) as lane:
                code.line(f"{self.total} {', '.join(f'sum{dot} = {self._bias(lane)}' for dot in range(dots))};")
                with code.block(f"AS_A_LOOP for (int32_t at = 0; at < {length}; at++)"):
                    code.line(f"const int16_t weight = {weights}[{plus(times(lane, length), 'at')}];")
                    code.line(*(f"sum{dot} += values[{dot}][at] * weight;" for dot in range(dots)))
                for index in range(dots):
                    code.store(self.target, place(index, lane), code.scaled(self.kernel.scaling, f"sum{index}", lane))

    def by_lanes(self) -> None:
        code, filters, by_row = self.code, self.filters, self.row == self.channel
        count, depth = len(filters), filters.shape[-1]
        per_group = count // self.groups
        depthwise = self.convolves and per_group == 1 and depth == 1
        whole = 1 if by_row else count if depthwise else per_group
        divisors = [size for size in range(1, _WIDEST_BLOCK + 1) if whole % size == 0]
        width = max(divisors, key=lambda size: size * (4 if size % 16 == 0 else 2 if size % 8 == 0 else 1))
        blocked = np.moveaxis(filters.reshape(-1, width, *filters.shape[1:]), 1, -1)
        weights = code.constants.add("weights", np.ascontiguousarray(blocked))
        # A narrow product lets the compiler multiply twice as many lanes at once.
        narrow = self.site.sources[0].largest * int(np.abs(filters, dtype=int).max()) < 2**15
        kind, lanes = "int16_t" if narrow else "int32_t", f"AS_A_LOOP for (int32_t lane = 0; lane < {width}; lane++)"
        with (
            code.loops("i", self.target.shape, self.outer, self.row) as result,
            code.loop("first", 1 if by_row else count, width) as first,
        ):
            first = "row" if by_row else first
            result[self.channel] = output = plus(first, "lane")
            code.line(f"{self.total} sums[{width}];", f"{lanes} sums[lane] = {self._bias(output)};")
            with self._terms(result) as (term, read):
                if self.groups > 1:
                    read[1] = output if depthwise else plus(times(f"{first} / {per_group}", depth), read[1])
                at = flat_index([f"{first} / {width}" if first and width > 1 else first, *term, "lane"], blocked.shape)
                value = code.centred(self.source, read)
                if not depthwise:
                    code.line(f"const {kind} value = ({kind}){grouped(value)};")
                    value = "value"
                code.line(f"{lanes} sums[lane] += ({kind})({value} * {weights}[{at}]);")
            with code.block(lanes):
                code.store(self.target, result, code.scaled(self.kernel.scaling, "sums[lane]", output))

    @contextmanager
    def _terms(self, result: list[Index]) -> Iterator[tuple[list[Index], list[Index]]]:
        """Loops over the terms of a sum. Yields the index of each in its filter, and the place that it reads."""
        with ExitStack() as stack:
            taps, places = stack.enter_context(sliding(self.code, self.site, result)) if self.convolves else ([], [])
            inner = stack.enter_context(self.code.loop("inner", self.filters.shape[-1]))
            read = [result[0], inner, *places] if self.convolves else following(self.source, [*result, inner])
            yield [*taps, inner], read

    def _bias(self, output: Index) -> Index:
        index = self.site.index_of("bias")
        return 0 if index is None else self.code.pick("bias", self.site.constants[index], [output])


def _covers(site: Site) -> bool:
    """Whether every tap of a convolution falls inside its source."""
    return site.node.op == "Conv" and not any(site.node["pads"] or ())


def _of_two_tensors(code: Code, kernel: Product, command: Command, paced: int | None) -> None:
    target = command.targets[0]
    with code.loops("i", target.shape, outermost_first(target), row_axis_of(target, paced)) as result:
        code.line(f"{'int32_t' if kernel.bound < 2**31 else 'int64_t'} sum = 0;")
        with code.loop("inner", command.space[-1]) as inner:
            code.line(
                "sum += {} * {};".format(*(code.centred(it, following(it, [*result, inner])) for it in command.sources))
            )
        code.store(target, result, code.scaled(kernel.scaling, "sum"))
