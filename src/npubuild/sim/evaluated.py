"""Kernels that take their function from onnxruntime: float layers, tables, and the CPU's layers."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from npubuild.array import Array
from npubuild.graph.ir import Graph, TensorType
from npubuild.graph.runtime import Session
from npubuild.sim.kernel import Kernel, Ranges, Site, Window
from npubuild.sim.numbers import cast

_ALIGNMENT = 64


def _aligned(values: Array) -> Array:
    """onnxruntime's vector sums start at an aligned address, so their last bits depend on where the input lies."""
    if not isinstance(values, np.ndarray) or values.dtype.kind != "f":
        return values
    room = np.empty(values.nbytes + _ALIGNMENT, np.uint8)
    copy = room[-room.ctypes.data % _ALIGNMENT :][: values.nbytes].view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy


class InFloat(Kernel):
    """Dequantizes, computes in float32 and quantizes, as a vector unit or a CPU would."""

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        graph, work = site.graph, site.layer.work
        self._names = [it.name for it in work.sources if it.role != "table"]
        self._results = [it.name for it in work.results]
        touched = {name for node in site.nodes for name in (*node.reads, *node.outputs) if name}
        constants = {name: site.scalars.get(name, graph.constants[name]) for name in touched & graph.constants.keys()}
        types = {name: graph.types[name] for name in touched}
        if work.space and not work.moves:
            types |= {
                name: TensorType(kind.dtype)
                for name, kind in types.items()
                if name not in constants or name in self._names
            }
        fed = list(dict.fromkeys(self._names))
        alone = Graph(
            fed, self._results, site.nodes, {name: it for name, it in constants.items() if name not in fed}, types
        )
        self._session = Session(replace(alone, opsets=graph.opsets), optimise=False)

    def evaluate(self, values: Sequence[Array]) -> list[Array]:
        results = self._session.run(dict(zip(self._names, map(_aligned, values), strict=False)))
        return [results[name] for name in self._results]

    def run(self, windows: Sequence[Window], wanted: Ranges) -> list[Array]:
        decoded = [
            form.decode(it.values) for form, it in zip(self.site.sources, windows[: len(self._names)], strict=False)
        ]
        results = self.evaluate([np.array(it, order="C", copy=None) for it in decoded])
        return [form.encode(it) for form, it in zip(self.site.results, results, strict=True)]


class OnCpu(InFloat):
    """Its tensors are the model's own, and may be sequences or have shapes that depend on the data."""

    def run(self, windows: Sequence[Window], wanted: Ranges) -> list[Array]:
        return self.evaluate([it.values for it in windows])


class Table(InFloat):
    """A function of one value. At 8 bits its table is among the weights, indexed by the value less the lowest."""

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        dtype = site.sources[0].dtype
        self._lowest, highest = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
        codes = np.arange(self._lowest, highest + 1).astype(dtype).reshape(*[1] * (len(site.shape()) - 1), -1)
        with np.errstate(all="ignore"):  # some values lie outside the function's domain
            self.table = super().run([Window(codes, ())], [])[0].ravel()

    def run(self, windows: Sequence[Window], wanted: Ranges) -> list[Array]:
        table = windows[1].values if len(self.table) == 256 else self.table
        return [np.asarray(table.take(windows[0].values.astype(np.int32) - self._lowest))]


class Interpolated(Table):
    """TOSA's table at 16 bits: 512 straight segments, and a result with seven bits of fraction."""

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self.slack += int(np.abs(self._at(np.arange(2**16)) - self.table).max())

    @property
    def knots(self) -> Array:
        return np.append(self.table[::128], self.table[-1]).astype(np.int32)

    def _at(self, codes: Array) -> Array:
        base, following = self.knots[codes >> 7], self.knots[(codes >> 7) + 1]
        return np.asarray(((base << 7) + (following - base) * (codes & 127) + 64) >> 7)

    def run(self, windows: Sequence[Window], wanted: Ranges) -> list[Array]:
        return [self._at(windows[0].values.astype(np.int32) - self._lowest).astype(self.table.dtype)]


class Movement(InFloat):
    """What the transfers of a layer must add up to. Only the uncut execution uses it."""

    def run(self, windows: Sequence[Window], wanted: Ranges) -> list[Array]:
        results: dict[int, Array] = {}
        for index, form in enumerate(self.site.results):
            if index not in results:
                recoded = (cast(source, form)(it.values) for source, it in zip(self.site.sources, windows, strict=True))
                moved = enumerate(self.evaluate([np.array(form.decode(it), order="C", copy=None) for it in recoded]))
                results |= {place: form.encode(it) for place, it in moved if form.same_as(self.site.results[place])}
        return [results[index] for index in range(len(results))]
