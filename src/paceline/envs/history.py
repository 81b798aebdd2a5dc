"""What it takes to play each copy's latest episode again, since environments themselves cannot be stored."""

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

# Past these, the actions would cost too much memory, so a resumed episode is cut.
MOST_STEPS, MOST_STEPS_IN_ALL = 30_000, 2_000_000


class Start(NamedTuple):
    """Where a copy's latest episode began."""

    generator: dict[str, Any] | None  # As it was before the reset; None if that was seeded.
    taken: int  # The copy's steps before it.
    calls: tuple[int, ...] = ()  # For each call during the episode, how many of its steps came first.


class History:
    def __init__(self, copies: int) -> None:
        self.starts, self.taken = [Start(None, 0)] * copies, [0] * copies
        self.calls: list[tuple[str, tuple]] = []
        self._steps: deque[tuple[Sequence[int], np.ndarray]] = deque(
            maxlen=min(MOST_STEPS, MOST_STEPS_IN_ALL // copies)
        )
        self._clock = 0

    def stepping(self, indices: Sequence[int], actions: np.ndarray) -> None:
        taken = self.taken
        for index in indices:
            taken[index] += 1
        self._steps.append((indices, actions))
        self._clock += 1

    def called(self, method: str, args: tuple) -> None:
        self.calls.append((method, args))
        for index, (start, taken) in enumerate(zip(self.starts, self.taken, strict=True)):
            if taken > start.taken:
                self.starts[index] = start._replace(calls=(*start.calls, taken - start.taken))

    def mark(self) -> tuple:
        """A point that `rewind` can go back to, cheap enough to take at every round."""
        return self.starts.copy(), self.taken.copy(), self._clock

    def rewind(self, mark: tuple) -> None:
        for _ in range(min(self._clock - mark[2], len(self._steps))):
            self._steps.pop()
        self.starts, self.taken, self._clock = mark

    def state(self) -> dict[str, Any]:
        """An episode's `actions` are None if some have been dropped."""
        missing = {index: self.taken[index] - start.taken for index, start in enumerate(self.starts)}
        missing = {index: count for index, count in missing.items() if count}
        backwards: list[list[Any]] = [[] for _ in self.starts]
        for indices, actions in reversed(self._steps):
            if not missing:
                break
            for index, action in zip(indices, actions, strict=True):
                if index in missing:
                    backwards[index].append(action)
                    if len(backwards[index]) == missing[index]:
                        del missing[index]
        actions_by_copy = [None if index in missing else np.array(each[::-1]) for index, each in enumerate(backwards)]
        starts = [tuple(start) for start in self.starts]
        return {"starts": starts, "actions": actions_by_copy, "taken": self.taken.copy(), "calls": self.calls.copy()}
