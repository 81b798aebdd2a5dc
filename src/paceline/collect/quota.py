"""Which copies must go on before a sample is complete."""

from collections.abc import Collection, Sequence
from typing import Literal

Unit = Literal["steps", "episodes"]


def shares(count: int, lanes: int) -> list[int]:
    share, extra = divmod(count, lanes)
    return [share + 1] * extra + [share] * (lanes - extra)


class EvenQuota:
    """Each copy has an equal share, so counts are exact and copies with short episodes are not favoured.

    If `whole`, a copy that has taken its steps goes on to the end of its episode.
    """

    room = None

    def __init__(self, lanes: list[int], count: int, unit: Unit, whole: bool) -> None:
        self._left, self._unit, self._whole = shares(count, len(lanes)), unit, whole
        self.active = lanes if count >= len(lanes) else lanes[:count]
        # Steps that all copies take together, and that finish no share, are only counted here.
        self._together, self._least = 0, self._left[-1] if unit == "steps" else 0

    @property
    def going_on(self) -> bool:
        """Whether every copy is sure to take another step after its next."""
        return self._together + 1 < self._least

    def count(self, stepped: Sequence[int], ended: Collection[int]) -> None:
        left = self._left
        if len(stepped) == len(left) and self.going_on:
            self._together += 1
            return
        self._least, counted = 0, stepped if self._unit == "steps" else ended
        for lane in counted:
            left[lane] -= 1
        if done := {lane for lane in (ended if self._whole else stepped) if left[lane] <= self._together}:
            self.active = [] if len(done) == len(left) else [lane for lane in self.active if lane not in done]


class PooledQuota:
    """Steps count whichever copy takes them."""

    going_on = False

    def __init__(self, lanes: list[int], count: int) -> None:
        self.active, self.room = lanes, count

    def count(self, stepped: Sequence[int], ended: Collection[int]) -> None:
        self.room -= len(stepped)
        if self.room <= 0:
            self.active = []
