"""Timing in turns, so that whatever else the machine does slows all the models alike."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from statistics import NormalDist, median
from typing import NamedTuple

FEWEST_ROUNDS = 6  # fewer cannot bracket a median with 95% confidence
_SHORTEST_TURN = 0.02  # seconds; a fast model repeats, so that its caches are warm


class Estimate(NamedTuple):
    """A median, and an interval that holds the true one with 95% confidence."""

    median: float
    low: float
    high: float


class Timing(NamedTuple):
    """The seconds of one run, and how many times as fast as the first it was in the same round."""

    seconds: Estimate
    speedup: Estimate
    rounds: int


def time_in_turns(
    runs: Sequence[Callable[[], object]],
    seconds: float,
    clock: Callable[[], float] = time.perf_counter,
) -> list[Timing]:
    """Give each a turn in each round, for about that many seconds in all."""

    def turn(run: Callable[[], object], repeats: int) -> float:
        start = clock()
        for _ in range(repeats):
            run()
        return (clock() - start) / repeats

    repeats = [math.ceil(_SHORTEST_TURN / max(turn(run, 1), 1e-6)) for run in runs]
    samples: list[list[float]] = [[] for _ in runs]
    end = clock() + seconds
    while len(samples[0]) < FEWEST_ROUNDS or clock() < end:
        first = len(samples[0])
        for step in range(len(runs)):
            index = (first + step) % len(runs)
            samples[index].append(turn(runs[index], repeats[index]))
    return [
        Timing(estimate(own), estimate([a / b for a, b in zip(samples[0], own)]), len(own))
        for own in samples
    ]


def estimate(samples: Sequence[float]) -> Estimate:
    """The interval lies between two of the samples, so it assumes nothing of their distribution."""
    ordered, count = sorted(samples), len(samples)
    below = NormalDist(count / 2, math.sqrt(count) / 2).inv_cdf(0.025)
    dropped = max(math.floor(below - 0.5), 0)
    return Estimate(median(ordered), ordered[dropped], ordered[-1 - dropped])
