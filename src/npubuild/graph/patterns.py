"""Reads meaning out of nodes: parameters given as inputs, and layers that exporters write as several nodes."""

from collections.abc import Mapping, Sequence
from math import inf, isclose, sqrt

import numpy as np

from npubuild.array import Array
from npubuild.graph.ir import Graph, Node
from npubuild.ops.kinds import ARITHMETIC, CLAMPS, PRODUCTS


def scalar(graph: Graph, name: str) -> float | None:
    value = graph.constants.get(name)
    return float(value.item()) if value is not None and value.size == 1 else None


def clamp_bounds(graph: Graph, node: Node) -> tuple[float, float] | None:
    """Of a Relu, or a Clip with constant bounds."""
    if node.op != "Clip":
        return (0.0, inf) if node.op == "Relu" else None
    low, high = (scalar(graph, node.inputs[i]) if node.input(i) else default for i, default in ((1, -inf), (2, inf)))
    return None if low is None or high is None else (low, high)


def line_of(node: Node, constants: Mapping[str, Array]) -> tuple[float, float] | None:
    """Gain and offset, if the node is a clamp or has one value as its other operand."""
    if node.op in CLAMPS or node.op == "Neg":
        return -1 if node.op == "Neg" else 1, 0
    known = [constants[name] for name in node.inputs if name in constants]
    if len(node.inputs) != 2 or len(known) != 1 or known[0].size != 1:
        return None
    value = float(known[0].item())
    lines = {"Add": (1, value), "Mul": (value, 0), "Sub": (-1, value)}
    if node.inputs[1] in constants:
        lines |= {"Sub": (1, -value)} | ({"Div": (1 / value, 0)} if value else {})
    return lines.get(node.op)


def is_multiplier(graph: Graph, node: Node) -> bool:
    """A Mul by a one for each channel: a place where equalisation can put gains."""
    ones = graph.constants.get(node.inputs[1]) if node.op == "Mul" else None
    return ones is not None and ones.shape == (*graph.shape(node.inputs[0])[1:2], 1, 1) and bool((ones == 1).all())


def is_interpolation(graph: Graph, node: Node) -> bool:
    """A depthwise Conv whose every output is a weighted mean of its input."""
    weights = graph.constants.get(node.inputs[1]) if node.op == "Conv" else None
    if weights is None or weights.shape[1] != 1 or weights.min() < 0 or np.any(graph.constants.get(node.input(2), 0)):
        return False
    return bool(np.allclose(weights.reshape(len(weights), -1).sum(1), 1))


def reduced_axes(graph: Graph, node: Node) -> list[int]:
    rank = len(graph.shape(node.inputs[0]))
    axes = graph.constants.get(node.input(1))
    if axes is None or not axes.size:
        return [] if node["noop_with_empty_axes"] or (node.input(1) and axes is None) else list(range(rank))
    return sorted(int(axis) % rank for axis in axes)


def layer_norm_ending_in(graph: Graph, producers: Mapping[str, Node], node: Node) -> tuple[str, float] | None:
    """(x, epsilon) if the node is the Div of (x - mean(x)) / sqrt(mean((x - mean(x))^2) + epsilon)."""

    def made_by(name: str, op: str) -> Node | None:
        found = producers.get(name)
        if found is None or found.op != op or not graph.is_static(found):
            return None
        last_axis = [len(graph.shape(found.inputs[0])) - 1]
        return found if op != "ReduceMean" or (reduced_axes(graph, found) == last_axis and found["keepdims"]) else None

    if (
        node.op == "Div"
        and (centred := made_by(node.inputs[0], "Sub"))
        and (mean := made_by(centred.inputs[1], "ReduceMean"))
        and mean.inputs[0] == centred.inputs[0]
        and (root := made_by(node.inputs[1], "Sqrt"))
        and (padded := made_by(root.inputs[0], "Add"))
        and (epsilon := scalar(graph, padded.inputs[1])) is not None
        and (variance := made_by(padded.inputs[0], "ReduceMean"))
        and (square := made_by(variance.inputs[0], "Pow"))
        and square.inputs[0] == node.inputs[0]
        and scalar(graph, square.inputs[1]) == 2
    ):
        return centred.inputs[0], epsilon
    return None


def may_mask_whole_rows(graph: Graph, producers: Mapping[str, Node], softmax: Node) -> bool:
    """Whether minus infinity may reach every score of a row. Products are taken to be finite."""
    pending, safe, scores = softmax.inputs[:1], set(), producers.get(softmax.inputs[0])
    if scores and scores.op == "Add" and softmax["axis"] in (-1, len(graph.shape(softmax.inputs[0])) - 1):
        masks = {name: np.atleast_1d(graph.constants[name]) for name in scores.inputs if name in graph.constants}
        safe = {name for name, mask in masks.items() if np.isfinite(mask).any(-1).all()}  # such as a causal one
    while pending:
        maker = producers.get(name := pending.pop())
        if name in safe or not graph.is_float(name) or (maker and maker.op in PRODUCTS):
            continue
        safe.add(name)
        if maker is None:
            if not np.isfinite(graph.constants.get(name, inf)).all():
                return True
        elif (
            maker.op in ("Log", "Reciprocal")
            or maker.subgraphs
            or (maker.op == "Div" and not scalar(graph, maker.inputs[1]))
        ):
            return True
        else:
            pending += maker.reads
    return False


def find_gelus(graph: Graph) -> list[list[Node]]:
    """The five nodes of each 0.5 * x * (1 + erf(x / sqrt(2))), in execution order."""
    producers, consumers = graph.producers(), graph.consumers()
    position = {node: index for index, node in enumerate(graph.nodes)}

    def only_reader(node: Node, op: str) -> Node | None:
        readers = consumers[node.outputs[0]]
        return (
            readers[0] if len(readers) == 1 and readers[0].op == op and node.outputs[0] not in graph.outputs else None
        )

    def has(node: Node, constant: float) -> bool:
        return any(isclose(scalar(graph, name) or 0, constant, rel_tol=1e-4) for name in node.inputs)

    found = []
    for erf in graph.nodes:
        scaled = producers.get(erf.inputs[0]) if erf.op == "Erf" else None
        if not (
            scaled
            and has(scaled, {"Div": sqrt(2), "Mul": sqrt(0.5)}.get(scaled.op, inf))
            and only_reader(scaled, "Erf")
            and (shifted := only_reader(erf, "Add"))
            and has(shifted, 1)
            and (product := only_reader(shifted, "Mul"))
        ):
            continue
        # The half is applied to x first, or by one of the two products that follow.
        early = [producers[name] for name in product.inputs if name in producers and producers[name].op == "Mul"]
        for other in [*(node for node in early if only_reader(node, "Mul")), only_reader(product, "Mul")]:
            nodes = [scaled, erf, shifted, product, other] if other else []
            outside = {name for node in nodes for name in graph.variables(node)} - {node.outputs[0] for node in nodes}
            if other and len(outside) == 1 and (has(other, 0.5) or has(product, 0.5)):
                found.append(sorted(nodes, key=position.__getitem__))
                break
    return found


def operands(graph: Graph, node: Node) -> list[int]:
    """Its constant inputs that are data, not parameters such as bounds, shapes or exponents."""
    data = node.op in ARITHMETIC | PRODUCTS | {"Concat", "PRelu"}
    scales = node.op in ("BatchNormalization", "LayerNormalization", "InstanceNormalization")
    indices = range(len(node.inputs)) if data else [1] if scales else []
    return [index for index in indices if node.inputs[index] in graph.constants and graph.is_float(node.inputs[index])]


def bias_of(graph: Graph, nodes: Sequence[Node]) -> tuple[Node, int] | None:
    """Where a weighted layer's bias is: as (node, input index)."""
    if nodes[0].op == "MatMul" and len(nodes) > 1 and nodes[1].op == "Add":
        return nodes[1], 1 - nodes[1].inputs.index(nodes[0].outputs[0])
    return (nodes[0], 2) if nodes[0].op in PRODUCTS and nodes[0].input(2) in graph.constants else None
