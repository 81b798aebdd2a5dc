"""Brings new environments to where stored ones stood, by playing each one's latest episode again."""

import time
from typing import Any

import numpy as np

from paceline.envs.copies import Copies
from paceline.envs.group import Info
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
    copies.unseeded = set(range(copies.count))
    if copies.lockstep:  # Its copies cannot be stepped apart.
        for call in history.calls:
            copies.call_some(range(copies.count), *call)
        history.starts, history.taken = [Start(None, taken) for taken in state["taken"]], state["taken"]
        return [None if taken else [] for taken in history.taken]

    infos: list[Any] = [None if each is None else [] for each in actions]
    waiting = _prepare(copies, starts, [each is None for each in actions])
    active = [lane for lane, each in enumerate(actions) if each is not None and len(each)]
    for begun in copies.reset(active):
        infos[begun.lane].append(begun.info)

    totals, t, deadline = [0.0] * copies.count, 0, time.monotonic() + MOST_SECONDS
    while active := [lane for lane in active if infos[lane] and t < len(actions[lane]) and lane not in copies.lost]:
        steps = copies.step(active, np.array([actions[lane][t] for lane in active]))
        t += 1
        for row, lane in enumerate(steps.lanes):
            totals[lane] += steps.rewards[row]
            infos[lane] += steps.infos[row : row + 1]
            if t == len(actions[lane]):
                same = totals[lane] == returns[lane] and np.array_equal(steps.observations[row], observations[lane])
            else:
                same = not (steps.terminated[row] or steps.truncated[row]) and time.monotonic() < deadline
            while waiting[lane] and waiting[lane][0][0] == t and lane not in copies.lost:
                copies.call_some([lane], *waiting[lane].pop(0)[1])
            if not same:
                infos[lane] = None

    for lane, calls in enumerate(waiting):
        for _, call in () if lane in copies.lost else calls:  # A restarted copy has had them all.
            copies.call_some([lane], *call)
    history.starts, history.taken = starts, state["taken"]
    return [None if lane in copies.lost else each for lane, each in enumerate(infos)]


def _prepare(copies: Copies, starts: list[Start], skipped: list[bool]) -> list[list[tuple[int, tuple[str, tuple]]]]:
    """Takes each copy to just before its episode's reset. Gives its calls still to come, each with its step."""
    calls, waiting = copies.history.calls, []
    # Environments may draw things once, at their seeded reset.
    seeds = {lane: copies.seeds[lane] for lane, start in enumerate(starts) if start.taken or skipped[lane]}
    copies.group.reset(seeds)
    for lane, start in enumerate(starts):
        earlier = len(calls) - len(start.calls)
        for call in calls[:earlier]:
            copies.call_some([lane], *call)
        if start.generator and not skipped[lane]:
            copies.group.set_generator(lane, start.generator)
            copies.unseeded.discard(lane)
        waiting.append(list(zip(start.calls, calls[earlier:], strict=True)))
    return waiting
