from npubuild.config.settings import NumberFormat, Operators
from npubuild.engine.job import Job
from npubuild.engine.store import Outcome
from npubuild.graph import serde
from npubuild.graph.cut import suggest_cut
from npubuild.legalize.gates import open_gates
from npubuild.legalize.legalizer import legalize
from npubuild.legalize.partition import partition
from npubuild.ops.precision import GivenEncodings, Precision
from npubuild.plan.tiling import too_large
from npubuild.plan.workload import Workload
from npubuild.stages.planning import read_chip


def run(job: Job) -> Outcome:
    source = serde.load(job.artifacts["import/graph.ir"])
    operators = job.setting("target.operators", Operators)
    form = job.setting("quant.format", NumberFormat)
    graph, fallbacks, rewritten = legalize(source, operators, job.settings["target.deny"], form.activations.bits)
    came_quantized = job.read("import/encodings.json", GivenEncodings).activations
    can_scale = all(op in operators.rules and op not in job.settings["target.deny"] for op in ("Mul", "HardSigmoid"))
    if job.settings["quant.opens_gates"] and can_scale and not came_quantized:
        graph = open_gates(graph, fallbacks)
    network = partition(graph, fallbacks, operators.fusions)
    if oversized := too_large(Workload(network, Precision(form), read_chip(job))):
        fallbacks |= {node: oversized[it.name] for it in network.layers if it.name in oversized for node in it.nodes}
        network = partition(graph, fallbacks, operators.fusions)
    serde.save(graph, job.output("graph.ir"))
    job.write("layers.json", network)

    macs, npu_macs = (sum(layer.macs for layer in layers) for layers in (network.layers, network.on_npu))
    facts = {
        "npu_mac_share": round(npu_macs / macs, 6) if macs else float(bool(network.on_npu)),
        "macs": macs,
        "npu_layers": len(network.on_npu),
        "fallbacks": [{"node": it.name, "op": it.op, "reason": it.fallback} for it in network.layers if it.fallback],
        "rewrites": rewritten,
        "suggested_outputs": suggest_cut(source, fallbacks),
    }
    summary = f"{len(network.on_npu)} layers on the NPU, {len(fallbacks)} on the CPU; {len(rewritten)} nodes rewritten"
    return Outcome(summary, {"partition": facts})
