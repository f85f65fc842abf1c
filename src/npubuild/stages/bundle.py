import json
import shutil
from pathlib import Path

from npubuild.config.units import parse_size, rough_size
from npubuild.engine.job import Job
from npubuild.engine.store import Outcome
from npubuild.report.gates import at_most

_NEEDED = ("model.onnx", "model.onnx.data", "calibration.bin", "io.json", "ktc.json")


def run(job: Job) -> Outcome:
    """The models of a package run one at a time, so they share the work buffer."""
    maps = [job.facts["plan"]["regions"]]
    for index, folder in enumerate(map(Path, job.settings["companions"]), 1):
        for name in (it for it in _NEEDED if (folder / "kit" / it).exists()):
            shutil.copyfile(folder / "kit" / name, job.output(f"kit/models/{index}/{name}"))
        maps.append(json.loads((folder / "report.json").read_bytes())["regions"])
    level = next(it["level"] for it in maps[0] if it["name"] == "weights")
    sizes = [{it["name"]: it["bytes"] for it in regions if it["level"] == level} for regions in maps]
    regions = {name: (max if name == "work" else sum)(it.get(name, 0) for it in sizes) for own in sizes for name in own}
    used, limit = sum(regions.values()), parse_size(job.settings["limits.memory"][level])
    gate = at_most(
        "package", used, limit, f"limits.memory.{level}: the package needs {used} bytes, over the limit of {limit}."
    )
    facts = {"package": {"recipes": job.settings["package"], "regions": regions, "bytes": used}, "gates": [gate]}
    return Outcome(f"{len(maps)} models in {rough_size(used)}", facts)
