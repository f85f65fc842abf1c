"""Both `fit` and `report`: each judges the facts that it is given."""

from typing import Any

from npubuild.engine.job import Job
from npubuild.engine.store import Outcome
from npubuild.release.manifest import versions
from npubuild.report.document import assemble, write_report
from npubuild.report.gates import accuracy_advice, accuracy_gates, partition_gates, verdict
from npubuild.report.summary import merge
from npubuild.report.vendor import judged_again, vendor_facts

_PICTURES = "evaluate/pictures.json"


def run(job: Job) -> Outcome:
    settings, facts = job.settings, merge(job.facts.values())
    changed = vendor_facts(facts)
    facts |= changed | job.read("plan/schedule.json", dict[str, Any])
    facts.pop("vendor_accuracy", None)
    gates = judged_again(facts.pop("gates"), facts.get("vendor", {}))
    gates = [] if settings.get("overruled") else gates
    on_partition = partition_gates(
        facts["partition"],
        settings["limits.fallbacks"],
        None if settings["target.cpu_fallback"] else settings["target.name"],
    )
    failure = verdict([*on_partition, *gates])
    gates += on_partition
    if "accuracy" in facts:
        on_accuracy = accuracy_gates(facts["accuracy"], settings)
        gates += on_accuracy
        failure = f"{verdict(gates)} {accuracy_advice(facts, settings)}" if verdict(on_accuracy) else failure
    names = (settings[key] for key in ("name", "target.name", "quant.name"))
    pictures = job.read(_PICTURES, list[Any]) if _PICTURES in job.artifacts else []
    facts |= {"provenance": _provenance(job, facts)} if "accuracy" in facts else {}
    write_report(assemble(*names, facts=[facts, {"gates": gates}], error=failure), job.folder, pictures)
    passed = f"{sum(gate['passed'] for gate in gates)} of {len(gates)} gates passed"
    return Outcome(passed, changed | {"gates": gates}, failure)


def _provenance(job: Job, facts: dict[str, Any]) -> dict[str, Any]:
    """By content, so with no paths and no times."""
    inputs = {name: blob.name for name, blob in job.under("source/").items()}
    inputs |= {f"data.{role}": facts[role]["digest"] or "generated" for role in ("calibration", "evaluation")}
    settings = {key: job.settings[key] for key in ("quant.method", "quant.effort", "preprocess")}
    vendor = facts.get("vendor")
    tool = {vendor["tool"]: vendor.get("release") or vendor["toolchain_digest"]} if vendor else {}
    return {"inputs": inputs, "settings": settings, "versions": versions() | tool}
