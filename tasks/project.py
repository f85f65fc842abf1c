"""Opens a project: its settings and stage fingerprints, reused while nothing that they came from has changed."""

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from npubuild import HOME, PACKAGE
from npubuild.engine import pipeline
from npubuild.engine.build import Build, setting
from npubuild.engine.digests import Digests, walk
from npubuild.engine.files import digest_of
from npubuild.engine.remote import Remote
from npubuild.engine.store import Store
from npubuild.engine.upkeep import hold_lease
from npubuild.errors import BuildError

# Resolvers such as ${oc.env:...} and extra search paths read what no file hash covers.
_READS_OUTSIDE = re.compile(rb"\$\{\s*[\w.]+\s*:|searchpath")
# A URL with a password or a token is not written into the memo.
_SECRET = re.compile(r"://[^/]*@|://.*\?")


class RecipeError(BuildError):
    """The recipe is invalid. `folders` are its output and cache folders, if it got as far as naming them."""

    def __init__(self, error: BuildError, folders: tuple[Path, Path] | None) -> None:
        super().__init__(str(error))
        self.folders = folders


class Project:
    def __init__(self, root: Path, overrides: Sequence[str]) -> None:
        self.root = root
        self.overrides = list(overrides)
        # The recipe may name another store, but what is remembered about the recipe cannot live there.
        chosen = [text.partition("=")[2].strip("'\"") for text in overrides if text.startswith("cache.dir=")]
        self._digests = Store(root / Path(chosen[-1] if chosen else ".npubuild").expanduser()).digests
        folders = HOME / "pipelines", root / "conf" / "pipelines"
        self._software = digest_of([sys.version, _installed(), _trees(self._digests, PACKAGE, *folders)])
        loaded = self._digests.remember(["pipelines", self._software], lambda: pipeline.load(*folders))
        self._loaded = loaded
        self.stages = pipeline.stages_with(loaded["stages"], [])
        self.pipelines: dict[str, dict[str, Any]] = loaded["pipelines"]

    def settings(self) -> dict[str, Any]:
        sources = _trees(self._digests, HOME / "conf", HOME / "schemas", self.root / "conf")
        key = ["settings", self._software, sources, str(self.root), str(Path.home()), self.overrides]
        return self._digests.remember(key, self._settings_to_keep) or self._resolve()

    def open_build(self, settings: dict[str, Any], goals: Sequence[str]) -> Build:
        locked = "release" in goals and "lock" not in goals and Path(settings["lock"]).is_file()
        companions = [
            str(self.root / "build" / name / f"{settings['target']['name']}-packaged") for name in settings["package"]
        ]
        settings = settings | {"locked": locked, "companions": companions, "overruled": False}
        toolchain, cache = settings["target"]["toolchain"], settings["cache"]
        active = self._lay_over(settings)
        named = (stage for goal in goals for stage in self.stages_of(goal) if stage in self.stages)
        if settings["target"]["plans_itself"] and "report" in pipeline.closure(self.stages, named):
            active = self._lay_over(settings := settings | {"overruled": True})
        fingerprints = self._digests.remember(
            ["fingerprints", self._software, toolchain, active],
            lambda: {
                name: pipeline.fingerprint(stage, {"toolchain": toolchain}) for name, stage in self.stages.items()
            },
        )
        for name, stage in self.stages.items():
            if stage.script:
                own = pipeline.script_digest(self.root, name, stage.script, self._digests)
                fingerprints[name]["code"] = digest_of([stage.run, own, self._software])
        store = Store(
            Path(cache["dir"]), Remote(cache["remote"], writable=not cache["read_only"]) if cache["remote"] else None
        )
        hold_lease(store.root)
        return Build(settings, self.stages, fingerprints, store)

    def stages_of(self, goal: str) -> list[str]:
        return list(self.pipelines[goal]["stages"]) if goal in self.pipelines else [goal]

    def _lay_over(self, settings: dict[str, Any]) -> list[Any]:
        active = [stages for key, stages in self._loaded["overlays"] if setting(settings, key)]
        self.stages = pipeline.stages_with(self._loaded["stages"], active)
        return active

    def _settings_to_keep(self) -> dict[str, Any] | bool:
        settings = not self._reads_outside() and self._resolve()
        if not settings or settings["target"]["platform"]:
            return False
        return (
            not any(_SECRET.search(url or "") for url in (settings["cache"]["remote"], settings["model"]["url"]))
            and settings
        )

    def _reads_outside(self) -> bool:
        folders = {HOME / "conf", self.root / "conf"}
        texts = [path.read_bytes() for folder in folders for path in folder.rglob("*.yaml")]
        return any(map(_READS_OUTSIDE.search, texts + [os.fsencode(text) for text in self.overrides]))

    def _resolve(self) -> dict[str, Any]:
        from npubuild.config.compose import compose  # Hydra and jsonschema take longer than an unchanged build
        from npubuild.config.resolve import locate, resolve

        folders = None
        try:
            recipe = compose(self.root, self.overrides)
            folders = locate(self.root, recipe)
            return resolve(self.root, recipe)
        except BuildError as error:
            raise RecipeError(error, folders) from error


def find_project(start: Path) -> Path:
    """The nearest folder with a recipe of its own or an npubuild dodo.py, or else `start`."""
    for folder in (start, *start.parents):
        dodo = folder / "dodo.py"
        if (folder / "conf" / "recipe").is_dir() or (dodo.is_file() and b"npubuild" in dodo.read_bytes()):
            return folder
    return start


def _trees(digests: Digests, *folders: Path) -> list[dict[str, str]]:
    return [digests.of(folder, walk(folder)) for folder in dict.fromkeys(folders)]


def _installed() -> list[str]:
    """Names and versions of all installed distributions, without opening any."""
    folders = [Path(entry) for entry in sys.path if entry and Path(entry).is_dir()]
    return [path.name for folder in folders for path in sorted(folder.iterdir()) if path.name.endswith("-info")]
