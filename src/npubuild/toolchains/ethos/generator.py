"""The quantized model in TOSA. Vela makes its own plan, so ours is not used."""

from collections.abc import Mapping

import msgspec

from npubuild.array import Array
from npubuild.ops.geometry import Operand
from npubuild.sim.device import Device
from npubuild.toolchains.ethos.kernels import lower
from npubuild.toolchains.ethos.lowering import Held, Lowering
from npubuild.toolchains.ethos.tosa import type_of
from npubuild.toolchains.lowering import blaming


def generate(device: Device, inputs: Mapping[str, Array], outputs: Mapping[str, Array]) -> dict[str, str]:
    workload, b = device.workload, Lowering(device)
    fed = [b.tensor(it.shape, type_of(it.dtype)) for it in inputs.values()]
    for name, value in zip(workload.inputs.values(), fed, strict=True):
        b.held[name] = Held(value, tuple(range(len(value.shape))))
    for layer in workload.layers:
        with blaming(layer, "TOSA"):
            lower(b, layer)
    results = [b.read(Operand(name, workload.shapes[name], ())) for name in workload.outputs.values()]
    golden = {
        side: [
            {"dtype": port.type.lower(), "values": it.astype(port.type.lower()).tolist()}
            for port, it in zip(ports, frame.values(), strict=True)
        ]
        for side, ports, frame in (("inputs", fed, inputs), ("outputs", results, outputs))
    }
    files = {"model.tosa.json": b.document(fed, results), "golden/stored.json": golden}
    return {name: msgspec.json.encode(content).decode() for name, content in files.items()}
