"""Pipelines: which stages exist, what each may read, and a fingerprint of its code and libraries."""

import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from importlib import metadata
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from npubuild import PACKAGE
from npubuild.engine.digests import Digests, walk
from npubuild.engine.files import digest_of, hash_file
from npubuild.errors import BuildError

_IMPORT = re.compile(r"^[ \t]*(?:from ([\w.]+) )?import (\([^)]*|[^#\n]*)", re.MULTILINE)


class Stage(NamedTuple):
    doc: str
    run: str  # a module with run(job) -> Outcome, or FILE.py:FUNCTION in the project
    settings: Sequence[str] = ()  # recipe keys that it is handed; part of the key
    reads: Sequence[str] = ()  # STAGE/FILE, STAGE/FOLDER/ or STAGE/facts; part of the key
    watch: str | None = None  # module:function that identifies what lies outside the store; part of the key
    locations: Sequence[str] = ()  # recipe keys that only say where the watched things are; not part of the key
    plugins: Sequence[str] = ()  # modules that it imports by name
    libraries: Sequence[str] = ()
    after: Sequence[str] = ()  # stages that must pass first, though nothing of theirs is read
    publish: Sequence[str] = ()  # its files and folders that go to the output folder

    @property
    def script(self) -> str:
        return self.run.rpartition(":")[0]

    @property
    def needs(self) -> list[str]:
        return list(dict.fromkeys([*self.after, *(name.partition("/")[0] for name in self.reads)]))


def load(*folders: Path) -> dict[str, Any]:
    """{"stages": {name: fields}, "pipelines": {name: {"doc", "stages"}}, "overlays": [[setting, {name: fields}]]}."""
    import yaml

    try:
        paths = [path for it in folders for path in sorted(it.glob("*.yaml"))]
        loaded = _described({path.stem: yaml.load(path.read_bytes(), yaml.CSafeLoader) for path in paths})
        stages = stages_with(loaded["stages"], [])
        known = {*stages, *(name for _, overlay in loaded["overlays"] for name in overlay)}
        for name in {need for stage in stages.values() for need in stage.needs} - known:
            raise KeyError(name)
    except (yaml.YAMLError, KeyError, TypeError, AttributeError, ValueError, RecursionError) as error:
        cause = " ".join(f"it lacks {error}".split() if isinstance(error, KeyError) else str(error).split())
        raise BuildError(f"A pipeline in {folders[-1]} cannot be read: {cause}.") from error
    return loaded


def _described(files: dict[str, Any]) -> dict[str, Any]:
    overlays = [[file["when"], file["stages"]] for file in files.values() if "when" in file]
    files = {name: file for name, file in files.items() if "when" not in file}

    def stages_of(name: str) -> dict[str, Any]:
        inherited = stages_of(files[name]["extends"]) if "extends" in files[name] else {}
        return inherited | dict(files[name]["stages"])

    return {
        "stages": {name: fields for pipeline in files for name, fields in stages_of(pipeline).items()},
        "pipelines": {
            name: {"doc": file["doc"], "stages": list(stages_of(name))} for name, file in files.items() if "doc" in file
        },
        "overlays": overlays,
    }


def stages_with(stages: Mapping[str, Any], overlays: Iterable[Mapping[str, Any]]) -> dict[str, Stage]:
    """An overlay adds stages, extends the lists of others, and replaces their other fields, or all with `anew`."""
    merged = {name: dict(fields) for name, fields in stages.items()}
    for overlay in overlays:
        for name, fields in overlay.items():
            known = merged[name] = {} if fields.get("anew") else merged.get(name, {})
            known |= {
                key: known.get(key, []) + value if isinstance(value, list) else value for key, value in fields.items()
            }
    return {
        name: Stage(**{key: it for key, it in fields.items() if key != "anew"})
        for name, fields in merged.items()
        if "run" in fields or name in stages
    }


def closure(stages: Mapping[str, Stage], goals: Iterable[str]) -> list[str]:
    """The goals and all that they need, each after its needs."""
    found: dict[str, None] = {}

    def visit(name: str) -> None:
        if name not in found:
            for need in stages[name].needs:
                visit(need)
            found[name] = None

    for goal in goals:
        visit(goal)
    return list(found)


def fingerprint(stage: Stage, placeholders: Mapping[str, str]) -> dict[str, str]:
    modules = [stage.run, *(name.format_map(placeholders) for name in stage.plugins)]
    code = {name: _module_digest(path) for name, path in imported_by(modules).items()}
    versions = {name: _version(name) for name in stage.libraries}
    return {"code": digest_of(code), "python": "{}.{}".format(*sys.version_info), **versions}


def imported_by(modules: Iterable[str]) -> dict[str, Path]:
    """The given modules, and all that they import from their own packages, directly or not."""
    pending = list(modules)
    own = {name.partition(".")[0] for name in pending}
    found: dict[str, Path] = {}
    while pending:
        name = pending.pop()
        if name not in found and name.partition(".")[0] in own and (path := _source_of(name)):
            found[name] = path
            pending += imports_in(path)
    return found


def script_digest(project: Path, key: str, file: str, digests: Digests) -> str:
    """Of a user's file, and of those beside it that it imports."""
    path = project / file
    if not path.is_file():
        raise BuildError(f"{key}: {path} is not a file. A relative path starts at the project's folder.")
    return digest_of(digests.of(path.parent, local_imports(path)))


def local_imports(script: Path) -> list[str]:
    """The script and the files that it imports from its own folder, directly or not, relative to that folder."""
    found = [script.name]
    for file in found:
        for module in imports_in.__wrapped__(script.parent / file):
            stems = accumulate(module.lstrip(".").split("."), "{}/{}".format)
            roots = ("", f"{Path(file).parent.as_posix()}/")
            names = [
                Path(root + stem + end).as_posix()
                for stem in stems
                for root in roots
                for end in (".py", "/__init__.py")
                if stem
            ]
            found += [name for name in dict.fromkeys(names) if name not in found and (script.parent / name).is_file()]
    return found


@cache
def imports_in(path: Path) -> list[str]:
    """Found by pattern, which is ten times as fast as parsing. A false hit only widens the fingerprint."""
    names: list[str] = []
    for module, listed in _IMPORT.findall(path.read_text(encoding="utf-8")):
        members = re.findall(r"[\w.]+", listed)
        names += [module, *(f"{module}.{member}" for member in members)] if module else members
    return names


@cache
def _source_of(module: str) -> Path | None:
    for root in [PACKAGE.parent] if module.startswith("npubuild") else map(Path, sys.path):
        stem = root.joinpath(*module.split("."))
        for path in (stem.with_suffix(".py"), stem / "__init__.py"):
            if path.is_file():
                return path
    return None


@cache
def _module_digest(path: Path) -> str:
    templates = path.parent / "templates"
    return digest_of([hash_file(path), {name: hash_file(templates / name) for name in walk(templates)}])


_version = cache(metadata.version)
