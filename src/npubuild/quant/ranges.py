"""The range of every float tensor of a legalized graph, from statistics taken before it was rewritten."""

from collections.abc import Mapping

import numpy as np

from npubuild.graph.ir import Graph, Node
from npubuild.graph.patterns import clamp_bounds
from npubuild.ops.kinds import AVERAGES, CLAMPS, GATES, PERMUTATIONS, PRODUCTS
from npubuild.ops.product import weight_axis
from npubuild.quant.calibrate import keeps_range
from npubuild.quant.statistics import Statistics

Range = tuple[float, float]


def tensor_ranges(graph: Graph, statistics: Mapping[str, Statistics]) -> dict[str, Range]:
    ranges = {name: (float(found.low.min()), float(found.high.max())) for name, found in statistics.items()}
    consumers = graph.consumers()
    # What is only rearranged has its result's range, and what is only clamped needs no more than that.
    for node in reversed(graph.nodes):
        if node.op in PERMUTATIONS | CLAMPS and node.outputs[0] in ranges and len(consumers[node.inputs[0]]) == 1:
            ranges.setdefault(node.inputs[0], ranges[node.outputs[0]])
    for node in graph.nodes:
        for name in node.outputs:
            if name and name not in ranges and graph.is_float(name) and (bound := _bound(graph, node, ranges)):
                ranges[name] = bound
    return ranges


def _bound(graph: Graph, node: Node, ranges: Mapping[str, Range]) -> Range | None:
    def range_of(name: str) -> Range | None:
        value = graph.constants.get(name)
        return ranges.get(name) if value is None else (float(value.min()), float(value.max()))

    if node.op == "Softmax" or node.op in GATES:
        return 0.0, 1.0
    takes_all = node.op in ("Concat", "Add", "Mul")
    known = [found for name in (node.inputs if takes_all else node.inputs[:1]) if (found := range_of(name))]
    if not known:
        return None
    if clamp := clamp_bounds(graph, node):
        low, high = np.clip(known[0], *clamp).tolist()
        return low, high
    if node.op == "Add":
        return sum(low for low, _ in known), sum(high for _, high in known)
    if node.op == "Mul":
        corners = np.outer(known[0], known[-1])
        return float(corners.min()), float(corners.max())
    low, high = min(0.0, *(low for low, _ in known)), max(0.0, *(high for _, high in known))
    if node.op in PRODUCTS and node.inputs[1] in graph.constants:
        weights = graph.constants[node.inputs[1]]
        rows = np.moveaxis(weights, weight_axis(node.op, node.attributes, weights.ndim), 0)
        rows = rows.reshape(len(rows), -1)
        plus, minus = rows.clip(min=0).sum(1), rows.clip(max=0).sum(1)
        bias = graph.constants.get(node.input(2), 0)
        return float((plus * low + minus * high + bias).min()), float((plus * high + minus * low + bias).max())
    return (low, high) if keeps_range(node) or node.op in AVERAGES or node.op in ("Concat", "Pad") else None
