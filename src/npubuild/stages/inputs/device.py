"""The model and its plan, as the simulator and the code generators take them."""

import msgspec

from npubuild.engine.job import Job
from npubuild.legalize.partition import redescribed
from npubuild.plan.program import Epoch, MemoryMap
from npubuild.plan.workload import Workload
from npubuild.quant.model import QuantizedModel
from npubuild.sim.device import Device
from npubuild.stages.inputs.plans import read_chip


def device_of(job: Job, model: QuantizedModel) -> Device:
    network = model.network if model.origins else redescribed(model.network, model.graph)
    return Device(model.graph, network, model.quantization, Workload(network, model.precision, read_chip(job)))


def read_program(job: Job) -> tuple[list[Epoch], MemoryMap]:
    epochs = msgspec.msgpack.decode(job.artifacts["plan/program/commands.bin"].read_bytes(), type=list[Epoch])
    return epochs, job.read("plan/program/memory.json", MemoryMap)
