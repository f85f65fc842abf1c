"""Gives buffers with known lifetimes offsets in one memory. The search is bounded by work, so it is repeatable."""

from collections.abc import Callable, Mapping, Sequence
from heapq import heappop, heapreplace
from itertools import accumulate, product
from math import inf
from random import Random
from typing import NamedTuple

_WORK = 3_000_000  # neighbours looked at
_MOST_ROUNDS = 400
Leads = Mapping[tuple[int, int], int]  # (a, b) -> a may overlap b, if it starts so many bytes before it


class Span(NamedTuple):
    size: int
    first: int  # both included
    last: int


_Placer = Callable[[Sequence[int]], list[int | None]]


class _Trial(NamedTuple):
    place: _Placer
    order: list[int]
    offsets: list[int | None]
    above: list[int]
    top: int
    excess: float


def live_bytes(spans: Sequence[Span], leads: Leads) -> list[int]:
    """At each time. No packing is lower than its maximum."""
    changes = [0] * (max((it.last for it in spans), default=0) + 2)
    for size, first, last in spans:
        changes[first] += size
        changes[last + 1] -= size
    live = list(accumulate(changes))
    for (early, late), lead in leads.items():
        live[spans[early].first] -= min(spans[late].size, spans[early].size - lead)
    return live


class Packer:
    def __init__(self, spans: Sequence[Span], leads: Leads) -> None:
        self._spans = spans
        # For each buffer: those live with it, how far it reaches above its start for them, and they for it.
        self._neighbours: list[list[tuple[int, int, int]]] = [[] for _ in spans]
        live: list[int] = []
        for index in sorted(range(len(spans)), key=lambda index: spans[index].first):
            live = [other for other in live if spans[other].last >= spans[index].first]
            for other in live:
                own, theirs = leads.get((index, other), spans[index].size), leads.get((other, index), spans[other].size)
                self._neighbours[index].append((other, own, theirs))
                self._neighbours[other].append((index, theirs, own))
            live.append(index)

    def lowest_gap(self, index: int, offsets: Sequence[int | None]) -> int:
        taken = [
            (at - own, at + theirs)
            for other, own, theirs in self._neighbours[index]
            if (at := offsets[other]) is not None
        ]
        taken.sort()
        offset = 0
        for low, high in taken:
            if offset <= low:
                break
            if high > offset:
                offset = high
        return offset

    def pack(self, members: Sequence[int], goal: int) -> list[int | None]:
        """Tries a few plain orders. While the best ends above the goal, it is changed a little at a time."""
        spans, random = self._spans, Random(0)
        keys: list[Callable[[Span], tuple[int, int]]] = [
            lambda it: (-it.size, it.first),
            lambda it: (it.first - it.last, -it.size),
            lambda it: (-it.size * (it.last - it.first + 1), it.first),
        ]
        trials: list[_Trial] = []
        for place, key in product((self._first_fit, self._bottom_up), keys):
            trials.append(self._trial(place, sorted(members, key=lambda index: key(spans[index])), goal))
            if not trials[-1].excess:
                return trials[-1].offsets
        best = min(trials, key=lambda it: it.top)
        rounds = _WORK // sum(len(self._neighbours[index]) + 4 for index in members)
        for current in (min(half, key=lambda it: it.top) for half in (trials[3:], trials[:3])):
            for _ in range(min(rounds // 2, _MOST_ROUNDS)):
                if best.top <= goal:
                    break
                trial = self._trial(current.place, self._changed(current, random), goal)
                best = min(best, trial, key=lambda it: it.top)
                if trial.excess <= current.excess * (1 + random.expovariate(30)):
                    current = trial
        return best.offsets

    def _first_fit(self, order: Sequence[int]) -> list[int | None]:
        offsets: list[int | None] = [None] * len(self._spans)
        for index in order:
            offsets[index] = self.lowest_gap(index, offsets)
        return offsets

    def _bottom_up(self, order: Sequence[int]) -> list[int | None]:
        """Always places a buffer that can lie lowest on those placed so far. The order breaks ties."""
        offsets: list[int | None] = [None] * len(self._spans)
        floors, waiting = [0] * len(offsets), [(0, rank, index) for rank, index in enumerate(order)]
        while waiting:
            floor, rank, index = waiting[0]
            if floor < floors[index]:
                heapreplace(waiting, (floors[index], rank, index))
                continue
            heappop(waiting)
            offsets[index] = floor
            for other, own, _ in self._neighbours[index]:
                if floors[other] < floor + own:
                    floors[other] = floor + own
        return offsets

    def _trial(self, place: _Placer, order: list[int], goal: int) -> _Trial:
        offsets = place(order)
        ends = {index: (offsets[index] or 0) + self._spans[index].size for index in order}
        above, top = [index for index, end in ends.items() if end > goal], max(ends.values(), default=0)
        return _Trial(place, order, offsets, above, top, max(0, top - goal) + sum(ends[it] - goal for it in above) / 8)

    def _changed(self, trial: _Trial, random: Random) -> list[int]:
        """Puts a buffer that sticks out, or one near it, before one of its neighbours."""
        ranks: dict[int, float] = {index: rank for rank, index in enumerate(trial.order)}
        for index in random.sample(trial.above, 1 + len(trial.above) // 32):
            for _ in range(random.choice((0, 1, 1, 2, 2, 3))):
                index = random.choice([it for it, _, _ in self._neighbours[index] if it in ranks] or [index])
            if earlier := [ranks[it] for it, _, _ in self._neighbours[index] if ranks.get(it, inf) < ranks[index]]:
                ranks[index] = random.choice(earlier) - 0.5
        return sorted(ranks, key=ranks.__getitem__)
