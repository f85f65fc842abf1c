from typing import Any

from npubuild.engine.job import Job
from npubuild.engine.store import Outcome
from npubuild.graph import serde
from npubuild.graph.verify import verify
from npubuild.legalize.fronts import with_integer_fronts
from npubuild.legalize.patches import with_patches
from npubuild.ops.adaptations import Adaptations
from npubuild.ops.layers import Network
from npubuild.ops.precision import Precision
from npubuild.plan.patches import choose_patches
from npubuild.plan.workload import Workload
from npubuild.stages.inputs.models import read_feeds
from npubuild.stages.inputs.plans import read_chip


def run(job: Job) -> Outcome:
    network, precision = job.read("legalize/layers.json", Network), job.read("assign/precision.json", Precision)
    graph, wanted = serde.load(job.artifacts["legalize/graph.ir"]), job.settings["patches"]
    feeds = read_feeds(job).values() if job.settings["target.integer_front"] else ()
    fronts = [front for feed in feeds if (front := feed.front) and front.name in graph.inputs]
    done, facts, patches = [], dict[str, Any](), None
    if fronts:
        fed = with_integer_fronts(graph, network, fronts)
        graph, network, precision = fed.graph, fed.network, fed.precision(precision)
        done.append(f"{len(fronts)} inputs converted")
    if wanted:
        patches = choose_patches(
            Workload(network, precision, read_chip(job)), None if wanted == "auto" else tuple(wanted)
        )
        patched = with_patches(graph, network, patches)
        verify(graph, patched.graph)
        network, precision = patched.network, patched.precision(precision)
        facts["patches"] = {"grid": list(patches.grid), "layers": patches.layers, "extra_macs": patches.extra_macs}
        done.append("{} layers in {} x {} patches".format(len(patches.layers), *patches.grid))
        done.append(f"{patches.extra_macs:.1%} more multiply-accumulates")
    job.write("adaptations.json", Adaptations(fronts, patches))
    job.write("layers.json", network)
    job.write("precision.json", precision)
    return Outcome("; ".join(done) or "nothing to change", facts)
