"""Brings new environments to where stored ones stood, by playing their episodes again."""

import time
from typing import Any

import numpy as np

from paceline.envs.copies import Copies, Info
from paceline.envs.history import History, Start

MOST_SECONDS = 60


def replay(
    copies: Copies, state: dict[str, Any], observations: np.ndarray, returns: np.ndarray
) -> list[list[Info] | None]:
    """Gives each copy's infos, or None where it did not arrive at the given observation and return."""
    copies.remake()
    history = copies.history = History(copies.count)
    history.starts, history.calls = [Start(*start) for start in state["starts"]], state["calls"]
    history.taken = [start.taken for start in history.starts]
    actions = state["actions"]
    infos: list[Any] = [None if each is None else [] for each in actions]
    waiting = [_prepare(copies, index) for index in range(copies.count)]
    active = [index for index, each in enumerate(actions) if each is not None and len(each)]
    for index in active:
        infos[index].append(copies.reset(index)[1])

    totals, t, deadline = [0.0] * copies.count, 0, time.monotonic() + MOST_SECONDS
    while active:
        steps = copies.step(active, np.array([actions[index][t] for index in active]))
        t += 1
        for row, index in enumerate(active):
            totals[index] += steps.rewards[row]
            infos[index] += steps.infos[row : row + 1]
            while waiting[index] and waiting[index][0][0] == t:
                copies.call_one(index, *waiting[index].pop(0)[1])
            if t == len(actions[index]):
                same = totals[index] == returns[index] and np.array_equal(steps.observations[row], observations[index])
            else:
                same = time.monotonic() < deadline
            if not same or steps.terminated[row] or steps.truncated[row]:
                infos[index] = None
        active = [index for index in active if infos[index] is not None and t < len(actions[index])]

    for index, calls in enumerate(waiting):
        for _, call in calls:
            copies.call_one(index, *call)
    history.taken = state["taken"]
    return infos


def _prepare(copies: Copies, index: int) -> list[tuple[int, tuple[str, tuple]]]:
    """Takes a copy to just before its episode's reset. Gives the calls still to come, each with its step."""
    env, start, calls = copies.envs[index], copies.history.starts[index], copies.history.calls
    earlier = len(calls) - len(start.calls)
    if start.generator:
        env.reset(seed=copies.seeds[index])  # Environments may draw things once, at their seeded reset.
    for call in calls[:earlier]:
        copies.call_one(index, *call)
    if start.generator:
        env.unwrapped.np_random.bit_generator.state = start.generator
    return list(zip(start.calls, calls[earlier:], strict=True))
