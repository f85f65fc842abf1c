"""A quantized model as the device holds it: the form of each tensor, each layer's kernel, and the stored constants."""

from collections.abc import Mapping, Sequence
from math import inf, prod

import ml_dtypes
import numpy as np

from npubuild.array import Array
from npubuild.graph.ir import Graph, Node
from npubuild.graph.patterns import line_of, operands
from npubuild.ops.geometry import Operand
from npubuild.ops.kinds import PRODUCTS
from npubuild.ops.layers import Layer, Network
from npubuild.plan.workload import Workload, last_reads
from npubuild.quant.quantization import Quantization
from npubuild.sim import axes, evaluated, pointwise, products, sliding
from npubuild.sim.kernel import Kernel, Site, Window
from npubuild.sim.normalising import Normalisation
from npubuild.sim.numbers import Form, cast

_FLOATS = {"bf16": np.dtype(ml_dtypes.bfloat16), "fp16": np.dtype(np.float16)}
_KERNELS: dict[str, type[Kernel]] = {
    "convolution": products.Convolution,
    "deconvolution": products.Deconvolution,
    "matmul": products.MatMul,
    "max_pool": sliding.MaxPool,
    "average_pool": sliding.AveragePool,
    "sum": axes.Reduction,
    "extreme": axes.Reduction,
    "arg_extreme": axes.ArgExtreme,
    "select": axes.Select,
    "resample": axes.Resample,
}
_INTEGER_KERNELS: dict[str, type[Kernel]] = {
    "table": evaluated.Table,
    "add": pointwise.Add,
    "multiply": pointwise.Multiply,
    "prelu": pointwise.PRelu,
    "softmax": pointwise.Softmax,
}


class Device:
    """Tensors have the workload's names."""

    def __init__(self, graph: Graph, network: Network, quantization: Quantization, workload: Workload) -> None:
        self.graph, self.workload, self._quantization = graph, workload, quantization
        self._float = _FLOATS.get(workload.precision.base.type)
        self._tosa_int16 = workload.precision.base.tosa_int16
        self._nodes = {node.name: node for node in graph.nodes}
        self.layers = {layer.name: layer for layer in workload.layers}
        tensors = (*workload.inputs.values(), *(name for layer in workload.layers for name in layer.outputs))
        self.forms = {name: self._form(name) for name in tensors}
        self.constants: dict[str, Array] = {}
        self.tables: dict[str, Array] = {}
        self.kernels = {layer.name: self._kernel(layer) for layer in network.layers}

    def run_uncut(self, layer: Layer, tensors: dict[str, Array]) -> None:
        work = layer.work
        values = [self.constants[it.name] if it.role else tensors[it.name] for it in work.sources]
        if work.kernel == "cast":
            results = [cast(self.forms[layer.inputs[0]], self.forms[layer.outputs[0]])(values[0])]
        else:
            windows = [Window(it, (0,) * len(operand.shape)) for it, operand in zip(values, work.sources, strict=True)]
            results = self.kernels[layer.name].run(windows, [*map(range, work.results[0].shape)])
        tensors.update(zip(layer.outputs, results, strict=True))

    def run_whole(self, feeds: Mapping[str, Array]) -> tuple[dict[str, Array], dict[str, Array]]:
        """The stored inputs and outputs, by the model's names."""
        workload, last = self.workload, last_reads(self.workload.layers, self.workload)
        inputs = {name: self.forms[own].encode(feeds[name]) for name, own in workload.inputs.items()}
        tensors = {own: inputs[name] for name, own in workload.inputs.items()}
        for index, layer in enumerate(workload.layers):
            self.run_uncut(layer, tensors)
            tensors = {name: it for name, it in tensors.items() if last[name] > index}
        return inputs, {name: tensors[own] for name, own in workload.outputs.items()}

    def _form(self, name: str) -> Form:
        original = self.workload.on_cpu.get(name, name)
        own, itemsize = self.graph.types[original].dtype or np.dtype(object), self.workload.itemsizes[name]
        if name != original or not itemsize:
            return Form(own, own)
        if not self.graph.is_float(name):
            return Form(own if itemsize == own.itemsize else np.dtype(f"u{itemsize}"), own)
        if self._float:
            return Form(self._float)
        encoding = self._quantization.activations[name]
        return Form(encoding.dtype, own, encoding)

    def _kernel(self, layer: Layer) -> Kernel:
        lowered, nodes = self.layers[layer.name], [self._nodes[name] for name in layer.nodes]
        constants = {}
        for index, (operand, stored) in enumerate(zip(layer.work.sources, lowered.work.sources, strict=True)):
            if operand.role:
                self.forms[stored.name], constants[index] = self._constant(
                    nodes, operand, self.workload.itemsizes[stored.name]
                )
        sources, results = (
            [self.forms[it.name] for it in side] for side in (lowered.work.sources, lowered.work.results)
        )
        scalars = {} if layer.fallback else self._rounded(nodes)
        kernel = self._choose(layer, sources[0] if sources else None)(
            Site(self.graph, layer, nodes, sources, results, constants, scalars, 15 if self._tosa_int16 else 31)
        )
        if isinstance(kernel, evaluated.Table):
            kernel.table = self._quantization.tables.get(layer.origin or layer.name, kernel.table)
            self.tables[layer.name], constants[1] = kernel.table, kernel.table[:256]
        for index, values in constants.items():
            name = lowered.work.sources[index].name
            self.constants[name], self.forms[name] = values, self.forms[name]._replace(dtype=values.dtype)
        return kernel

    def _choose(self, layer: Layer, first: Form | None) -> type[Kernel]:
        kernel = layer.work.kernel
        if layer.fallback or first is None:
            return evaluated.OnCpu
        if layer.work.moves:
            return evaluated.Movement
        in_float = first.dtype.kind not in "iu"
        length = prod(layer.work.results[0].shape) // prod(layer.work.space) if layer.work.space else inf
        if kernel == "softmax":
            in_float |= (first.dtype.itemsize > 1 and not self._tosa_int16) or length > pointwise.Softmax.LONGEST
        if layer.op in ("LayerNormalization", "InstanceNormalization") and first.dtype.itemsize == 1:
            parameters = [it.name for it in layer.work.sources[1:]] == self._nodes[layer.name].inputs[1:]
            if parameters and length <= Normalisation.LONGEST:
                return Normalisation
        if kernel == "table" and self._tosa_int16 and first.dtype.itemsize > 1:
            is_line = layer.op != "Gelu" and line_of(self._nodes[layer.name], self.graph.constants)
            return pointwise.Linear if is_line else evaluated.Interpolated
        return _KERNELS.get(kernel) or (not in_float and _INTEGER_KERNELS.get(kernel)) or evaluated.InFloat

    def _constant(self, nodes: Sequence[Node], operand: Operand, itemsize: int) -> tuple[Form, Array]:
        if not operand.name:  # the kernel derives it
            return Form(np.dtype(np.int32)), np.zeros(operand.shape, np.int32)
        values = self.graph.constants[operand.name]
        places = [
            (node.name, index) for node in nodes for index, name in enumerate(node.inputs) if name == operand.name
        ]
        stored = next(filter(None, map(self._quantization.constants.get, places)), None)
        if stored and operand.role != "real":
            dtype = np.dtype(f"{stored.integers.dtype.kind}{itemsize}")
            return Form(dtype, encoding=stored.encoding), stored.integers.astype(dtype, copy=False)
        dtype = self._float if self._float and itemsize == self._float.itemsize else np.dtype(np.float32)
        return Form(dtype), np.asarray(self._rounded(nodes).get(operand.name, values), dtype)

    def _rounded(self, nodes: Sequence[Node]) -> dict[str, Array]:
        """The small constants of a layer, as the real values that the device has for them."""
        rounded = {}
        for node in nodes:
            for index in operands(self.graph, node):
                name, stored = node.inputs[index], self._quantization.constants.get((node.name, index))
                if self.graph.constants[name].ndim > 1 and node.op in PRODUCTS and self.graph.size(name) > 1:
                    continue
                if stored:
                    rounded[name] = stored.encoding.dequantize(stored.integers)
                elif self._float:
                    rounded[name] = self.graph.constants[name].astype(self._float).astype(np.float32)
        return rounded
