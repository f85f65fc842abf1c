"""The ONNX file that a vendor's tool takes: safe names, and the SDK's opset."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from onnx import helper

from npubuild.config.settings import OnnxVersions
from npubuild.errors import BuildError
from npubuild.graph.builder import Builder
from npubuild.graph.ir import Graph, Names
from npubuild.graph.serde import save_onnx
from npubuild.ops.adaptations import Front
from npubuild.ops.kinds import CLAMPS
from npubuild.quant.model import QuantizedModel
from npubuild.quant.ranges import Range

# Vendors' configs split lists at commas and blanks, and have no way to quote.
_UNSAFE = re.compile(r"[^\w./:\-]", re.ASCII)


class Payload(NamedTuple):
    """For an adapter whose tool takes more than model.onnx."""

    model: QuantizedModel
    fronts: list[Front]  # that the model still lacks
    tensors: dict[str, str]  # the names that the kit changes
    nodes: dict[str, str]
    versions: OnnxVersions
    features: list[str]
    folder: Path  # the kit, to write into


def with_clips(source: Graph, ranges: Mapping[str, Range]) -> Graph:
    """Clips these outputs of convolutions, whose readers ignore what lies beyond, for a vendor that takes min and max.

    Without it, the ignored tail of an equalised channel would set the whole tensor's step.
    """
    builder, consumers = Builder(source), source.consumers()
    for node in source.nodes:
        name = builder.scope = node.outputs[0]
        if node.op != "Conv" or name not in ranges or any(reader.op in CLAMPS for reader in consumers[name]):
            builder.keep(node)
            continue
        whole = builder.tensor_name(f"{name}/unclipped")
        builder.graph.types[whole] = source.types[name]
        builder.keep(replace(node, outputs=[whole]))
        builder.add("Clip", whole, *map(builder.constant, ranges[name]), output=name)
    return builder.graph


def safe_names(names: Iterable[str]) -> dict[str, str]:
    """Replacements for those of the names that need one."""
    names = list(names)
    issued = Names(names)
    return {name: issued.fresh(_UNSAFE.sub("_", name)) for name in names if _UNSAFE.search(name)}


def save_model(
    graph: Graph, tensors: Mapping[str, str], nodes: Mapping[str, str], versions: OnnxVersions, path: Path
) -> None:
    opset = graph.opsets[""]
    if opset > versions.opset or helper.find_min_ir_version_for([helper.make_opsetid("", opset)]) > versions.ir:
        raise BuildError(
            f"target.sdk takes opset {versions.opset} and IR {versions.ir}, but the kit needs opset {opset}."
        )
    graph = graph.renamed(tensors)
    save_onnx(replace(graph, nodes=[replace(node, name=nodes.get(node.name, node.name)) for node in graph.nodes]), path)
