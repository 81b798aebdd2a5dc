"""The stepping interface that environments have, wherever they run."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from paceline.data.spaces import Spaces

Info = dict[str, Any]
Seeds = Mapping[int, int | None]  # By copy.


class Begun(NamedTuple):
    """What a reset gave."""

    lane: int
    observation: Any
    mask: Any  # From `info`, or None.
    info: Info
    generator: dict[str, Any] | None  # The state of `np_random` before a reset with no seed.


class Steps(NamedTuple):
    """What a step gave, for each copy in `lanes`. The next call may overwrite the observations."""

    lanes: Any
    rewards: list[float]
    observations: np.ndarray
    terminated: list[bool]
    truncated: list[bool]
    infos: list[Info]  # Empty unless they are kept.
    masks: Any  # From `info`, by copy. `Copies` packs them into one array.


class Group(Protocol):
    """`reset` and `step` give the results that are ready, which may be fewer than were asked for, or earlier ones.

    Ask again for a reset that has not come. With `wait_for`, `step` waits only until that many copies are ready.
    `going_on` promises that a copy whose episode ends will be reset next, so that this can be done at once.
    """

    spaces: Spaces
    has_time_limit: bool
    lockstep: bool  # No copy can wait while the others step.
    culprit: int | None  # The copy that the latest exception came from.
    lost: set[int]  # Copies whose episode is gone. The caller empties it.

    def reset(self, seeds: Seeds, wait_for: int | None = None) -> list[Begun]: ...

    def step(
        self, lanes: Sequence[int], actions: np.ndarray, wait_for: int | None = None, *, going_on: bool = False
    ) -> Steps: ...

    def call(self, lanes: Sequence[int], method: str, args: tuple) -> list[Any]: ...

    def set_generator(self, lane: int, state: dict[str, Any]) -> None: ...

    def interrupt(self) -> None:
        """Gives up the work that is still going on, after an exception."""

    def remake(self) -> None: ...

    def close(self) -> None: ...


def snapshot(value: Any) -> Any:
    """A copy that an environment cannot change by writing into its own dicts, lists and arrays."""
    if value is None:
        return None
    if isinstance(value, dict):
        return {key: snapshot(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(snapshot, value))
    return value.copy() if isinstance(value, (np.ndarray, set)) else value
