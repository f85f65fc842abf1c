"""Layers that only move data, as strided copies."""

from collections.abc import Sequence
from itertools import accumulate, product
from math import prod

import numpy as np

from npubuild.graph.axis_maps import FILL, picked_indices
from npubuild.graph.ir import Graph, Node
from npubuild.graph.patterns import scalar
from npubuild.ops.geometry import WHOLE, Move, Operand, Reach, aligned_axes, strided
from npubuild.ops.kinds import VIEWS
from npubuild.ops.layers import Work


def describe_movement(graph: Graph, node: Node) -> Work | None:
    if node.op == "Concat":
        return _joined(graph, node, node.inputs, node.outputs[0])
    if graph.variables(node) != node.inputs[:1]:
        return None
    if node.op == "Split":
        return _joined(graph, node, node.outputs, node.inputs[0])
    before, after = graph.shape(node.inputs[0]), graph.shape(node.outputs[0])
    if node.op in VIEWS:
        return _reshape(node, before, after)
    if node.op == "Transpose":
        reach = tuple(Reach(int(axis)) for axis in np.argsort(node["perm"] or range(len(before))[::-1]))
        return _single("transpose", node, before, reach, after, [Move(after, 0, reach, 0, aligned_axes(len(after)))])
    if node.op in ("DepthToSpace", "SpaceToDepth"):
        return _shuffle(node, before, after)
    return _cropped_and_padded(graph, node, before, after) if node.op in ("Slice", "Pad", "Gather") else None


def _single(
    kernel: str,
    node: Node,
    before: tuple[int, ...],
    reach: Sequence[Reach],
    after: tuple[int, ...],
    moves: list[Move],
    fill: float = 0,
) -> Work:
    source = Operand(node.inputs[0], before, tuple(reach))
    result = Operand(node.outputs[0], after, aligned_axes(len(after)))
    return Work(kernel, after, [source], [result], planar=node.op.count("Space") > 0, moves=moves, fill=fill)


def _joined(graph: Graph, node: Node, parts: Sequence[str], whole: str) -> Work | None:
    shape, shapes = graph.shape(whole), [graph.shape(name) for name in parts]
    axis, same = node["axis"] % len(shape), aligned_axes(len(shape))
    if not all(map(prod, shapes)) or not graph.is_float(whole):
        return None
    pieces, moves = [], []
    for index, start in enumerate(accumulate((it[axis] for it in shapes[:-1]), initial=0)):
        role = "operand" if parts[index] in graph.constants else ""
        pieces.append(
            Operand(parts[index], shapes[index], (*same[:axis], strided(axis, -start), *same[axis + 1 :]), role)
        )
        placed = (*same[:axis], strided(axis, start), *same[axis + 1 :])
        moves.append(
            Move(shapes[index], index, same, 0, placed)
            if node.op == "Concat"
            else Move(shapes[index], 0, placed, index, same)
        )
    joined = [Operand(whole, shape, same)]
    return (
        Work("concat", shape, pieces, joined, moves=moves)
        if node.op == "Concat"
        else Work("slice", shape, joined, pieces, moves=moves)
    )


def _reshape(node: Node, before: tuple[int, ...], after: tuple[int, ...]) -> Work:
    """An axis can be cut if the Reshape leaves it as it is."""
    places = {(prod(after[:axis]), size): axis for axis, size in enumerate(after) if size > 1}
    reach = tuple(Reach(places.get((prod(before[:axis]), size), -1)) for axis, size in enumerate(before))
    kept = tuple(Reach(axis) if Reach(axis) in reach else WHOLE for axis in range(len(after)))
    space = tuple(1 if it == WHOLE else size for it, size in zip(kept, after, strict=True))
    sources, results = [Operand(node.inputs[0], before, reach)], [Operand(node.outputs[0], after, kept)]
    return Work("reshape", space, sources, results, moves=[Move(space, 0, reach, 0, kept)])


def _shuffle(node: Node, before: tuple[int, ...], after: tuple[int, ...]) -> Work:
    block, to_space = node["blocksize"], node.op == "DepthToSpace"
    deep, wide = (before, after) if to_space else (after, before)
    space, moves = (*wide[:2], *deep[2:]), []
    for phase, (row, column) in enumerate(product(range(block), repeat=2)):
        channels = strided(1, phase, block**2) if node["mode"] == "CRD" else strided(1, phase * wide[1])
        in_deep = (Reach(0), channels, Reach(2), Reach(3))
        in_wide = (Reach(0), Reach(1), strided(2, row, block), strided(3, column, block))
        moves.append(Move(space, 0, in_deep, 0, in_wide) if to_space else Move(space, 0, in_wide, 0, in_deep))
    plane = [Reach(axis, divisor=block) if to_space else Reach(axis, block, 0, block - 1) for axis in (2, 3)]
    return _single(
        "depth_to_space" if to_space else "space_to_depth", node, before, [Reach(0), WHOLE, *plane], after, moves
    )


def _cropped_and_padded(graph: Graph, node: Node, before: tuple[int, ...], after: tuple[int, ...]) -> Work | None:
    """If each axis takes evenly spaced indices, with fill values around them."""
    picks = picked_indices(graph, node)
    if picks is None:
        return None
    reach, taken, placed, space, fills = [], [], list[Reach](), list[int](), []
    for axis, indices in enumerate(picks):
        real = indices[indices != FILL]
        step = int(real[1] - real[0]) if len(real) > 1 else 1
        if not len(real) or step < 1 or (np.diff(real) != step).any():
            return None
        margin, start = int((indices != FILL).argmax()), int(real[0])
        rest = aligned_axes(len(after))[axis + 1 :]
        for low, count in ((0, margin), (margin + len(real), len(indices) - margin - len(real))):
            fills += [
                Move((*space, count, *after[axis + 1 :]), -1, (), 0, (*placed, strided(axis, low), *rest))
            ] * bool(count)
        reach.append(Reach(axis, step, start - margin * step, start - margin * step))
        taken.append(strided(axis, start, step))
        placed.append(strided(axis, margin))
        space.append(len(real))
    moves = [*fills, Move(tuple(space), 0, tuple(taken), 0, tuple(placed))]
    fill = scalar(graph, node.input(2)) or 0 if fills else 0
    return _single("pad" if fills else "slice", node, before, reach, after, moves, fill)
