"""Brings new environments to where stored ones stood, by playing each one's latest episode again."""

import time
from typing import Any

import numpy as np

from paceline.envs.copies import Copies, Info, generator_of
from paceline.envs.history import History, Start

MOST_SECONDS = 60


def replay(
    copies: Copies, state: dict[str, Any], observations: np.ndarray, returns: np.ndarray
) -> list[list[Info] | None]:
    """Gives each copy's infos, or None where it did not arrive at the given observation and return.

    A finished episode is played again too, as that shows whether the environment had state that is now lost.
    """
    copies.remake()
    starts, actions = [Start(*start) for start in state["starts"]], state["actions"]
    history = copies.history = History(copies.count)
    history.taken, history.calls = [start.taken for start in starts], state["calls"]
    infos: list[Any] = [None if each is None else [] for each in actions]
    waiting = [_prepare(copies, index, start, actions[index] is None) for index, start in enumerate(starts)]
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
                same = not (steps.terminated[row] or steps.truncated[row]) and time.monotonic() < deadline
            if not same:
                infos[index] = None
        active = [index for index in active if infos[index] is not None and t < len(actions[index])]

    for index, calls in enumerate(waiting):
        for _, call in calls:
            copies.call_one(index, *call)
    history.starts, history.taken = starts, state["taken"]
    return infos


def _prepare(copies: Copies, index: int, start: Start, skipped: bool) -> list[tuple[int, tuple[str, tuple]]]:
    """Takes a copy to just before its episode's reset. Gives the calls still to come, each with its step."""
    env, calls = copies.envs[index], copies.history.calls
    earlier = len(calls) - len(start.calls)
    if start.taken or skipped:
        env.reset(seed=copies.seeds[index])  # Environments may draw things once, at their seeded reset.
    for call in calls[:earlier]:
        copies.call_one(index, *call)
    if start.generator:
        generator_of(env).state = start.generator
    return list(zip(start.calls, calls[earlier:], strict=True))
