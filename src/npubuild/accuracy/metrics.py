"""Figures of the whole model: against labels, between the two models' boxes, and by the user's own functions."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from npubuild.accuracy.detection import Boxes, agreement_counts, mean_average_precision, read_boxes, strongest
from npubuild.array import Array
from npubuild.config.settings import Metrics
from npubuild.data.samples import Samples
from npubuild.errors import BuildError
from npubuild.user_code import load_function

Outputs = Mapping[str, Array]
_UNLABELLED = 255  # in a mask


class Scorer:
    """Takes one sample at a time, in order."""

    def __init__(self, settings: Metrics, project: Path, samples: Samples) -> None:
        self._detections, self._samples = settings.detections, samples
        self._custom = {
            name: load_function(project, f"metrics.custom.{name}", it) for name, it in settings.custom.items()
        }
        decoder = settings.detections and settings.detections.function
        self._decode = load_function(project, "metrics.detections.function", decoder) if decoder else None
        if samples.label_kind == "boxes" and not settings.detections:
            raise BuildError("data.annotations needs metrics.detections, to tell how the outputs hold boxes.")
        self._means: dict[str, list[float]] = {}
        self._areas = np.zeros((2, 2, 0))  # by model: each class's intersection and union
        self._counts = np.zeros(3, int)
        self._boxes: list[tuple[Boxes, Boxes, Boxes]] = []

    @property
    def is_idle(self) -> bool:
        return not (self._custom or self._detections or self._samples.label_kind)

    def add(self, index: int, expected: Outputs, actual: Outputs) -> None:
        label, kind = self._samples.label(index), self._samples.label_kind
        for name, function in self._custom.items():
            self._means.setdefault(name, []).append(function(expected, actual, label, then=float))
        if kind == "class":
            for name, outputs in (("top1_float", expected), ("top1", actual)):
                self._means.setdefault(name, []).append(float(_classes(outputs, as_map=False).item() == label))
        elif kind == "mask":
            self._add_masks(label, [_classes(outputs, as_map=True) for outputs in (expected, actual)])
        if self._detections:
            first, second = (strongest(self._read(it), self._detections.nms_iou) for it in (expected, actual))
            self._counts += agreement_counts(first, second, self._detections)
            if kind == "boxes":
                self._boxes.append((first, second, Boxes(label[:, :4], label[:, 5], label[:, 4])))

    def _read(self, outputs: Outputs) -> Boxes:
        assert self._detections
        if self._decode:
            return Boxes(*self._decode(outputs, then=_as_boxes))
        return read_boxes(outputs, self._detections, self._samples.image_size)

    def _add_masks(self, label: Array, maps: list[Array]) -> None:
        truth = np.asarray(
            Image.fromarray(label.astype(np.int32)).resize(maps[0].shape[::-1], Image.Resampling.NEAREST)
        )
        known = (truth != _UNLABELLED) & (truth >= 0)
        size = max(self._areas.shape[2], 1 + int(truth[known].max(initial=0)), *(1 + int(it.max()) for it in maps))
        self._areas = np.pad(self._areas, [(0, 0), (0, 0), (0, size - self._areas.shape[2])])
        for areas, found in zip(self._areas, maps, strict=True):
            common, predicted, true = (
                np.bincount(it, minlength=size) for it in (found[known & (found == truth)], found[known], truth[known])
            )
            areas += common, predicted + true - common

    def figures(self) -> dict[str, float]:
        found = {name: float(np.mean(values)) for name, values in self._means.items()}
        if self._areas.size:
            found["miou_float"], found["miou"] = (
                np.mean(common[union > 0] / union[union > 0]) for common, union in self._areas
            )
        if self._detections:
            expected, matched, actual = self._counts.tolist()
            found |= {
                "boxes_float": expected,
                "boxes": actual,
                "box_agreement": matched / expected if expected else float(not actual),
            }
        if self._boxes:
            first, second, truths = zip(*self._boxes, strict=True)
            found |= {"map_float": mean_average_precision(first, truths), "map": mean_average_precision(second, truths)}
        found |= {
            f"{name}_drop": found[f"{name}_float"] - found[name]
            for name in ("top1", "miou", "map")
            if f"{name}_float" in found
        }
        for name, value in found.items():
            if not np.isfinite(value):
                raise BuildError(f"Metric '{name}' is {value}. Its function must return a finite number.")
        return {name: round(float(value), 6) for name, value in found.items()}


def _classes(outputs: Outputs, *, as_map: bool) -> Array:
    """The first output's class, or its class for each pixel."""
    name, values = next(iter(outputs.items()))
    values = values.squeeze()
    if values.ndim == (3 if as_map else 1):
        values = values.argmax(int(np.argmin(values.shape)))
    elif values.dtype.kind == "f":  # one probability
        values = values > 0.5
    if values.ndim != (2 if as_map else 0):
        wanted = "masks" if as_map else "classes"
        raise BuildError(f"The labels are {wanted}, but output '{name}' has shape {outputs[name].shape}. Remove them.")
    return np.asarray(values, np.int64)


def _as_boxes(result: Any) -> tuple[Array, Array, Array]:
    corners, scores, classes = result
    return np.reshape(corners, (-1, 4)), np.ravel(scores), np.broadcast_to(np.ravel(classes), np.size(scores))
