"""Splits and joins samplers' states by copy. A checkpoint holds them joined, so it fits any number of samplers."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import numpy as np

from paceline.collect.table import Table
from paceline.data.recorder import row_dtype


def regrouped(sources: Sequence[tuple[Any, range]], actor: Any, episodes: np.ndarray, begun: int, clock: int) -> Any:
    """A `ResumableSampler`'s state, for the given copies of each source. `episodes` numbers their latest ones."""
    counts = [len(state["copies"]["taken"]) for state, _ in sources]

    def gather(get: Callable[[Any], Any]) -> Any:
        """Of an array or a list that has an entry for each copy, or for each copy of each agent."""
        values = [get(state) for state, _ in sources]
        pieces = [
            value[slot * count + own.start : slot * count + own.stop]
            for slot in range(len(values[0]) // counts[0])
            for value, count, (_, own) in zip(values, counts, sources, strict=True)
        ]
        return list(chain(*pieces)) if isinstance(values[0], list) else np.concatenate(pieces)

    def of_actor(get: Callable[[Any], Any]) -> Any:
        if isinstance((first := get(sources[0][0]))[0], dict):  # Scripted agents' attributes.
            return gather(get)
        return [gather(lambda state, at=at: get(state)[at]) for at in range(len(first))]  # type: ignore[misc]

    def open_rows(get: Callable[[Any], Any], spaces: Any) -> np.ndarray:
        rows = gather(get).view(row_dtype(spaces))
        rows["lane"] = rows["episode"] = np.arange(len(rows))
        return rows

    def of_side(name: str) -> tuple:
        def part(state: Any) -> Any:
            return state["sampler"][1]["sides"][name]

        rows = open_rows(lambda state: part(state)[1][0], actor.sides[name].spaces)
        rows["game"], rows["step"] = np.resize(episodes, len(rows)), clock - 1
        lanes = gather(lambda state: part(state)[0])
        return lanes, (rows.view(f"V{rows.itemsize}"), len(rows)), of_actor(lambda state: part(state)[2])

    if isinstance(actor, Table):
        acting: Any = {
            "sides": {name: of_side(name) for name in actor.sides},
            "lineups": gather(lambda state: state["sampler"][1]["lineups"]),
            "counts": (gather(lambda state: state["sampler"][1]["counts"][0]), clock),
            "so_far": tuple(gather(lambda state, at=at: state["sampler"][1]["so_far"][at]) for at in range(2)),  # type: ignore[misc]
        }
    else:
        acting = of_actor(lambda state: state["sampler"][1])
    rows = open_rows(lambda state: state["sampler"][0][0], actor.spaces)
    rows["episode"] = episodes
    between = gather(lambda state: [copy in state["sampler"][2] for copy in range(len(state["copies"]["taken"]))])
    copies = {key: gather(lambda state, key=key: state["copies"][key]) for key in ("starts", "actions", "taken")}  # type: ignore[misc]
    return {
        "copies": copies | {"calls": sources[0][0]["copies"]["calls"]},
        "sampler": ((rows.view(f"V{rows.itemsize}"), begun), acting, set(np.flatnonzero(between).tolist())),
    }
