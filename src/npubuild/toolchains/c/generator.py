"""The command stream as C: a function for each command, and a table that runs them."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from npubuild.array import Array
from npubuild.errors import BuildError
from npubuild.plan.program import Command, Epoch, MemoryMap, Port
from npubuild.sim.device import Device
from npubuild.toolchains.c.code import Code, Constants, array_text, c_type, comment
from npubuild.toolchains.c.kernels import write_command
from npubuild.toolchains.lowering import blaming
from npubuild.toolchains.templating import render


def generate(
    device: Device,
    inputs: Mapping[str, Array],
    outputs: Mapping[str, Array],
    epochs: Sequence[Epoch],
    memory: MemoryMap,
) -> dict[str, str]:
    if not device.workload.chip.layout.plain_ports:
        raise BuildError("target.layout.plain_ports: the generated C takes its inputs only in row-major order.")
    constants, steps, table = Constants(), list[dict[str, Any]](), []
    for epoch in epochs:
        first = len(steps)
        paced: list[tuple[Command, int | None, int, int]] = [
            (it.command, it.axis, it.period, it.delay) for it in epoch.stream
        ]
        for command, axis, period, delay in paced or [(it, None, 1, 0) for it, _ in epoch.commands()]:
            if command.op == "view":
                continue
            code, layer = Code(device, memory, constants), device.layers[command.layer]
            with blaming(layer, "C"):
                write_command(code, command, axis)
            title = f"{layer.name}: {' + '.join([layer.op, *layer.fused])} to {list(command.targets[0].shape)}"
            rows = 1 if axis is None else command.space[axis]
            steps.append(
                {"title": comment(title), "body": "\n".join(code.lines), "delay": delay, "period": period, "rows": rows}
            )
        ticks = max((it["delay"] + (it["rows"] - 1) * it["period"] + 1 for it in steps[first:]), default=0)
        table += [(first, len(steps), ticks)] * bool(ticks)

    def describe(kind: str, index: int, port: Port, golden: Array) -> dict[str, Any]:
        assert port.view
        form = device.forms[port.tensor]
        return {
            "macro": f"MODEL_{kind}_{index}",
            "title": comment(port.name),
            "offset": Code(device, memory, constants).start_of(port.view),
            "type": c_type(golden.dtype),
            "golden": golden,
            "encoding": form.encoding,
            "array": "static " + array_text(f"golden_{kind.lower()}_{index}", golden),
            "name": f"golden_{kind.lower()}_{index}",
        }

    bodies = "".join(it["body"] for it in steps)
    return render(
        __name__,
        ["model.h", "model.c", "weights.c", "selftest.c"],
        notice=comment(device.graph.notice) if device.graph.notice else "",
        arena_bytes=memory.activation_peak,
        alignment=memory.alignment,
        steps=steps,
        epochs=table,
        inputs=[describe("INPUT", index, it, inputs[it.name]) for index, it in enumerate(memory.inputs)],
        outputs=[describe("OUTPUT", index, it, outputs[it.name]) for index, it in enumerate(memory.outputs)],
        constants=[(c_type(it.dtype), name, it.size, array_text(name, it)) for name, it in constants.arrays.items()],
        accessors=sorted(set(re.findall(r"\b(load|store)_(u?int[0-9]+)\(", bodies))),
        used=set(re.findall(r"\b(rescale|clamp|larger|smaller|root)\(", bodies)),
    )
