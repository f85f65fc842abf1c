"""Which files make up a data set, and which of its samples are used."""

import re
from collections.abc import Iterable
from typing import Literal

from npubuild.errors import BuildError

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm", ".avif")
LABELS = "labels.csv"
_HELD_OUT = 5  # one sample in so many

Share = Literal["all", "kept", "held out"]


def images_among(names: Iterable[str]) -> list[str]:
    return [name for name in names if name.lower().endswith(IMAGE_SUFFIXES)]


def files_among(names: Iterable[str]) -> list[str]:
    return [name for name in names if name != LABELS and name.lower() != "thumbs.db"]


def as_numbered(name: str) -> list[int | str]:
    """A key for the order that people mean: frame2 before frame10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name.lower()))]


def select(total: int, most: int, share: Share, *, consecutive: bool) -> list[int]:
    """Indices of at most `most` samples, spread evenly unless they are frames. The split ignores `most`."""
    indices = list(range(total))
    if share != "all":
        if total < 2:
            raise BuildError("data.calibration has one sample, so none can be held out. Set data.evaluation.")
        count = max(1, total // _HELD_OUT)
        held = set(indices[-count:] if consecutive or total < _HELD_OUT else indices[_HELD_OUT - 1 :: _HELD_OUT])
        indices = [index for index in indices if (index in held) == (share == "held out")]
    if consecutive or len(indices) <= most:
        return indices[:most]
    return [indices[step * len(indices) // most] for step in range(most)]
