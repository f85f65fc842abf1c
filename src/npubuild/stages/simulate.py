from msgspec.structs import replace

from npubuild.config.units import rough_size
from npubuild.engine.job import Job
from npubuild.engine.store import Outcome
from npubuild.sim.machine import pack_weights
from npubuild.sim.proof import prove
from npubuild.stages.inputs.device import device_of, read_program
from npubuild.stages.inputs.models import first_frame, read_quantized, read_simulated


def run(job: Job) -> Outcome:
    model = read_quantized(job)
    device, (epochs, memory) = device_of(job, model), read_program(job)
    arenas = pack_weights(device, epochs, memory)
    job.output("program/weights.bin").write_bytes(arenas.region("weights").data)

    exact = model.precision.base.type == "int"
    if exact and not model.origins:
        simulated = read_simulated(job)
    else:  # the simulator's float layers share no exponents
        simulated = model._replace(
            precision=replace(model.precision, base=replace(model.precision.base, block=None))
        ).simulated()
    proof = prove(device, epochs, memory, arenas, simulated, first_frame(job, model), job.progress)
    facts = {"bit_exact": exact, "dma_bytes": proof.dma_bytes, "largest_step": proof.largest_step if exact else None}
    job.write("program/simulation.json", facts)
    agreement = "equal to the uncut execution " + ("bit for bit" if exact else "within tolerance")
    return Outcome(f"{len(epochs)} epochs, {agreement}; DMA moved {rough_size(proof.dma_bytes)}", {"simulation": facts})
