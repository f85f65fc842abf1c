"""Outputs that are images, mattes or label maps, as small PNG files for the report."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from npubuild.array import Array
from npubuild.data.samples import Samples

_SIDE, _LEAST_SIDE, _MOST_OUTPUTS = 224, 16, 4
_PALETTE = np.random.default_rng(1).integers(40, 256, (256, 3), np.uint8)


def pictures_of(
    samples: Samples, expected: Mapping[str, Array], actual: Mapping[str, Array], outputs: Sequence[str]
) -> list[dict[str, Any]]:
    """The tensors are those of the first sample."""
    source, found = _input(samples), []
    aspect = 1 if source is None else len(source) / source.shape[1]
    for name in outputs:
        exact, rounded = _plane(expected[name], aspect), _plane(actual[name], aspect)
        if exact is None or rounded is None or (source is not None and len(exact) * 8 < len(source)):
            continue
        shown = {} if source is None else {"input": _spread(source, source)}
        if exact.shape[2] not in (1, 3):
            exact, rounded = (it.argmax(2)[..., None] for it in (exact, rounded))
        if exact.dtype.kind == "f" or exact.shape[2] == 3:
            error = np.abs(exact.astype(float) - rounded).max(2, keepdims=True)
            shown |= {"float": _spread(exact, exact), "quantized": _spread(rounded, exact)}
            shown[f"difference, up to {error.max():.3g}"] = _spread(error, np.array([0, error.max()]))
        else:
            shown |= {
                key: _PALETTE[it[..., 0].astype(np.uint8)] for key, it in (("float", exact), ("quantized", rounded))
            }
            shown["where they differ"] = (exact != rounded).any(2, keepdims=True) * np.uint8(255)
        found.append({"output": name, "images": {title: _png(it) for title, it in shown.items()}})
    return found[:_MOST_OUTPUTS]


def _input(samples: Samples) -> Array | None:
    first = samples.columns[0]
    values = _plane(samples.stored(0)[first.port.name], None)
    if values is None or values.shape[2] not in (1, 3):
        return None
    return values[..., ::-1] if first.pixels and first.pixels.color == "bgr" else values


def _plane(values: Array, aspect: float | None) -> Array | None:
    """Rows, columns and channels, thinned to the size that is shown. The input's aspect tells the layout."""
    if values.ndim not in (3, 4) or len(values) != 1 or (values.ndim == 3 and values.dtype.kind == "f"):
        return None
    values = values[0] if values.ndim == 4 else values
    layouts = [np.moveaxis(values, 0, 2), values]
    values = min(layouts, key=lambda it: abs(len(it) / it.shape[1] - aspect) if aspect else it.shape[2])
    step = -(-max(values.shape[:2]) // _SIDE)
    return np.nan_to_num(values[::step, ::step]) if min(values.shape[:2]) >= _LEAST_SIDE else None


def _spread(values: Array, like: Array) -> Array:
    low, high = float(like.min()), float(like.max())
    return np.asarray(((values.astype(float) - low) / (high - low or 1) * 255).clip(0, 255), np.uint8)


def _png(pixels: Array) -> str:
    file = io.BytesIO()
    Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0]).save(file, "png")
    return base64.b64encode(file.getvalue()).decode()
