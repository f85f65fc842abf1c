"""Runs a plan beside the uncut execution, and that beside the simulated ONNX model, layer by layer."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from npubuild.array import Array
from npubuild.graph.ir import Graph
from npubuild.graph.runtime import Session
from npubuild.ops.layers import Layer
from npubuild.parallel import Progress, in_order
from npubuild.plan.program import Command, Epoch, MemoryMap
from npubuild.plan.traffic import dma_bytes
from npubuild.sim.arenas import Arenas
from npubuild.sim.device import Device
from npubuild.sim.kernel import Ranges, SimulationFault
from npubuild.sim.machine import Machine

FLOAT_TOLERANCE = 0.02  # of a tensor's largest value


class Proof(NamedTuple):
    outputs: dict[str, Array]  # as stored
    dma_bytes: int
    largest_step: int  # by which a layer differs from the simulated model


def prove(
    device: Device,
    epochs: Sequence[Epoch],
    memory: MemoryMap,
    arenas: Arenas,
    simulated: Graph,
    feeds: Mapping[str, Array],
    progress: Progress[int] = lambda items, _: iter(items),
) -> Proof:
    run = _Run(device, memory, arenas, feeds)
    reference = _Reference(device, simulated)
    steps = list(
        progress(in_order(lambda it: reference.compare(*it), run.layers(epochs), workers=1), len(device.layers))
    )
    predicted = sum(map(dma_bytes, epochs))
    if run.machine.dma_bytes != predicted:
        raise SimulationFault(f"DMA moved {run.machine.dma_bytes} bytes, where the plan has {predicted}")
    return Proof(run.outputs(), predicted, max(steps, default=0))


def _near(expected: Array, actual: Array, whole: Array) -> bool:
    whole = whole.astype(np.float32)
    tolerance = FLOAT_TOLERANCE * np.abs(whole[np.isfinite(whole)]).max(initial=0) + 1e-6
    return np.allclose(expected.astype(np.float32), actual.astype(np.float32), 0, tolerance, equal_nan=True)


class _Run:
    def __init__(self, device: Device, memory: MemoryMap, arenas: Arenas, feeds: Mapping[str, Array]) -> None:
        self._device, self._memory, self._arenas = device, memory, arenas
        self._exact = device.workload.precision.base.type == "int"
        self.machine = Machine(device, memory, arenas, self._compare)
        self._uncut = {port.tensor: device.forms[port.tensor].encode(feeds[port.name]) for port in memory.inputs}
        self._stored: dict[str, Array] = {}
        for port in memory.inputs:
            values = self.machine.heap[port.tensor] = self._uncut[port.tensor]
            if port.view:
                arenas.write(port.view, [*map(range, values.shape)], values)

    def layers(self, epochs: Sequence[Epoch]) -> Iterator[tuple[Layer, dict[str, Array]]]:
        """Runs each epoch both ways, and yields each layer with its uncut inputs and outputs."""
        layers, kept = self._device.layers, {port.tensor for port in self._memory.outputs}
        last = {
            name: index
            for index, it in enumerate(epochs)
            for layer in it.layers
            for name in (*layers[layer].inputs, *layers[layer].outputs)
        }
        for index, epoch in enumerate(epochs):
            for layer in map(layers.__getitem__, epoch.layers):
                self._device.run_uncut(layer, self._uncut)
                yield layer, {name: self._uncut[name] for name in (*layer.inputs, *layer.outputs)}
            self.machine.run(epoch)
            self._uncut |= self._stored  # so that float errors do not add up from epoch to epoch
            self._uncut = {
                name: it for name, it in self._uncut.items() if last.get(name, index) > index or name in kept
            }
            self._stored = {}

    def outputs(self) -> dict[str, Array]:
        found = {}
        for port in self._memory.outputs:
            expected = found[port.name] = self._uncut[port.tensor]
            if (
                port.view
                and self._arenas.read(port.view, [*map(range, expected.shape)], expected.dtype).tobytes()
                != expected.tobytes()
            ):
                raise SimulationFault(f"output '{port.name}' is overwritten before the end")
        return found

    def _compare(self, command: Command, tensor: str, ranges: Ranges, values: Array) -> None:
        where = tuple(slice(it.start, it.stop, it.step) for it in ranges)
        expected = self._uncut[tensor][where]
        if np.array_equal(expected, values, equal_nan=values.dtype.kind not in "iub"):
            return
        if self._exact or values.dtype.kind in "iub" or not _near(expected, values, self._uncut[tensor]):
            raise SimulationFault(f"'{command.layer}' gives other values for '{tensor}' than it does uncut")
        if tensor not in self._stored:
            self._stored[tensor] = self._uncut[tensor].copy()
        self._stored[tensor][where] = values


class _Reference:
    def __init__(self, device: Device, simulated: Graph) -> None:
        self._device, self._simulated, self._producers = device, simulated, simulated.producers()
        self._places = {node: place for place, node in enumerate(simulated.nodes)}

    def compare(self, layer: Layer, stored: Mapping[str, Array]) -> int:
        """The most steps by which the layer's outputs differ from those that the model gives for the same inputs."""
        if layer.fallback:
            return 0
        forms, largest = self._device.forms, 0
        feeds = {name: np.array(forms[name].decode(stored[name]), order="C", copy=None) for name in layer.inputs}
        for name, values in Session(self._part(layer), optimise=False).run(feeds).items():
            if stored[name].dtype.kind in "iu":
                steps = int(np.abs(forms[name].encode(values).astype(np.int32) - stored[name]).max(initial=0))
                largest, good = max(largest, steps), steps <= 1 + self._device.kernels[layer.name].slack
            else:
                good = _near(values, stored[name], values)
            if not good:
                raise SimulationFault(f"'{layer.name}' differs from simulated.onnx by more than it may")
        return largest

    def _part(self, layer: Layer) -> Graph:
        graph, nodes, pending = self._simulated, set(), list(layer.outputs)
        while pending:
            name = pending.pop()
            if name not in layer.inputs and (node := self._producers.get(name)) and node not in nodes:
                nodes.add(node)
                pending += node.reads
        constants = {name: graph.constants[name] for node in nodes for name in node.reads if name in graph.constants}
        ordered = sorted(nodes, key=self._places.__getitem__)
        return replace(graph, inputs=layer.inputs, outputs=layer.outputs, nodes=ordered, constants=constants)
