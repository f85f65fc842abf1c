from npubuild.engine.job import Job
from npubuild.engine.store import Outcome
from npubuild.quant.quantization import save_quantization
from npubuild.release.lock import write_lock
from npubuild.stages.inputs.device import device_of
from npubuild.stages.inputs.models import read_quantized
from npubuild.stages.unlock import locked_inputs

_AS_THEY_ARE = ("assign/", "equalise/", "evaluate/", "import/tail.ir", "payload/derived/")


def run(job: Job) -> Outcome:
    model = read_quantized(job)
    files = {name: it for name, it in job.artifacts.items() if name.startswith(_AS_THEY_ARE)}
    quantization = model.quantization
    if (
        job.settings["target.generates"] or job.settings["target.integer_front"]
    ):  # these kits hold our tables, which float functions fill
        quantization = quantization._replace(tables=device_of(job, model).tables)
    files["quantize/quantization.bin"] = job.scratch / "quantization.bin"
    save_quantization(quantization, files["quantize/quantization.bin"])
    write_lock(job.output("recipe.lock"), locked_inputs(job), job.facts, files)
    return Outcome(f"{len(files)} files and the metrics", {})
