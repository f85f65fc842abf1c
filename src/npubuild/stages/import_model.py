from npubuild.config.settings import InputSettings
from npubuild.engine.job import Job
from npubuild.engine.store import Outcome
from npubuild.graph import serde
from npubuild.graph.importer import import_model


def run(job: Job) -> Outcome:
    model, weights = serde.load_apart(job.artifacts["source/model.onnx"], job.artifacts.get("source/model.onnx.data"))
    given = job.setting("model.inputs", dict[str, InputSettings])
    head, tail, interface, encodings, notes = import_model(model, given, job.settings["model.outputs"], weights)
    serde.save(head, job.output("graph.ir"))
    if tail:
        serde.save(tail, job.output("tail.ir"))
    job.write("interface.json", interface)
    job.write("encodings.json", encodings)
    cut = f", and {len(tail.nodes)} in the tail" if tail else ""
    return Outcome(f"{len(head.nodes)} nodes{cut}", {"notes": notes})
