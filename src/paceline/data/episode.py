"""One episode: finished, or as it stands at a step."""

import math
from typing import Any, Self

import numpy as np

from paceline.data.masks import MASK
from paceline.data.recorder import masks_of
from paceline.data.stats import mean
from paceline.errors import PacelineError


class Watched:
    """What callbacks have of any episode.

    `infos` has the reset's first, `user` is scratch space for callbacks, and `env` is the copy that played it.
    """

    def __init__(self, terminated: bool = False, truncated: bool = False) -> None:
        self.terminated, self.truncated = bool(terminated), bool(truncated)
        self.infos: list[dict[Any, Any]] = []
        self.user: dict[Any, Any] = {}
        self.evaluating = False
        self.env = self._length = 0
        self._logged: dict[str, list[float]] = {}

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self)} steps, terminated={self.terminated}, truncated={self.truncated})"

    @property
    def metrics(self) -> dict[str, float]:
        """The mean of what was logged under each name."""
        return {name: mean(values) for name, values in self._logged.items()}

    def log(self, name: str, value: Any) -> None:
        """Adds a number to this episode's metric `name`. Several values in one episode are averaged."""
        if type(value) is not float:
            array = np.asarray(value)
            value = float(array.item()) if array.size == 1 and array.dtype.kind in "biuf" else value
        if not (isinstance(name, str) and name and type(value) is float and math.isfinite(value)):
            raise PacelineError(f"episode.log needs a name and one finite number, got {name!r} and {value!r:.80}.")
        self._logged.setdefault(name, []).append(value)

    def reveal(self, info: dict[str, Any], terminated: bool, truncated: bool) -> None:
        """Moves on by one stored step."""
        self._length += 1
        self.infos.append(info)
        self.terminated, self.truncated = terminated, truncated


class Episode(Watched):
    """`observations` has one more entry than `actions` and `rewards`. The arrays are read-only.

    Where a log has no final observation, the one before stands in for it and `final_known` is false.
    """

    final_known = True
    spaces: Any = None  # If they are known.

    def __init__(
        self,
        observations: Any,
        actions: Any,
        rewards: Any,
        *,
        terminated: bool = False,
        truncated: bool = False,
        log_probs: Any = None,
        action_masks: Any = None,
    ) -> None:
        super().__init__(terminated, truncated)
        self._columns = {
            "next_observation": np.array(observations),
            "action": np.array(actions),
            "reward": np.array(rewards, np.float64),
        }
        if log_probs is not None:
            self._columns["log_prob"] = np.array(log_probs, np.float64)
        if action_masks is not None:
            self._columns[MASK] = np.array(action_masks, bool)
        self._length = self._stored = len(actions)
        if len(observations) != len(actions) + 1 or len(rewards) != len(actions):
            raise PacelineError(
                "An episode needs one reward for each action and one more observation, the final one. "
                f"Got {len(observations)} observations, {len(actions)} actions and {len(rewards)} rewards."
            )
        for name, values in (("log_probs", log_probs), ("action_masks", action_masks)):
            if values is not None and len(values) != len(actions):
                raise PacelineError(f"An episode of {len(actions)} actions needs as many {name}, got {len(values)}.")

    @property
    def observations(self) -> np.ndarray:
        return self._view("next_observation", self._length + 1)

    @property
    def actions(self) -> np.ndarray:
        return self._view("action", self._length)

    @property
    def rewards(self) -> np.ndarray:
        return self._view("reward", self._length)

    @property
    def log_probs(self) -> np.ndarray | None:
        """The log-probability of each action as it was taken, if the agent gave them."""
        return self._view("log_prob", self._length) if "log_prob" in self._columns else None

    @property
    def action_masks(self) -> np.ndarray | None:
        """The mask that each action was chosen under, if the agent uses them."""
        return self._view(MASK, self._length) if MASK in self._columns else None

    def store(self, rows: np.ndarray) -> None:
        """Takes in the recorder's next rows of this episode. They stay hidden until `reveal`."""
        for name, column in self._columns.items():
            start = self._stored + (name == "next_observation")
            end = start + len(rows)
            if end > len(column):
                grown = np.empty((max(end, 2 * len(column)), *column.shape[1:]), column.dtype)
                grown[:start] = column[:start]
                column = self._columns[name] = grown
            column[start:end] = masks_of(rows) if name == MASK else rows[name]
        self._stored += len(rows)

    def state(self) -> dict[str, Any]:
        """All but the infos, which may hold anything and which a replay gives back."""
        names = ("observations", "actions", "rewards", "log_probs", "action_masks")
        arrays = {name: getattr(self, name) for name in names}
        return {"arrays": arrays, "user": self.user, "logged": self._logged}

    @classmethod
    def from_state(cls, state: dict[str, Any], env: int, infos: list[dict]) -> Self:
        episode = cls(**state["arrays"])
        episode.user, episode._logged, episode.env, episode.infos = state["user"], state["logged"], env, infos
        return episode

    def _view(self, name: str, length: int) -> np.ndarray:
        view = self._columns[name][:length]
        view.flags.writeable = False
        return view
