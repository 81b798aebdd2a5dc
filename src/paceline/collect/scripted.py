"""Any object with `act(observation)`, as an actor for many lanes."""

import copy
from typing import Any

import numpy as np

from paceline.data.layout import MisfitError
from paceline.data.recorder import Lanes
from paceline.data.spaces import Spaces
from paceline.errors import PacelineError


class ScriptedActor:
    """Each lane has its own deep copy of the object, so that its state belongs to one environment."""

    def __init__(self, agent: Any, spaces: Spaces, lanes: int) -> None:
        if isinstance(agent, type) or not callable(getattr(agent, "act", None)):
            raise PacelineError(
                f"An agent must be an object with an act(observation) method, got {agent!r:.80}. "
                "For a saved policy, use load(path)."
            )
        self._original, self._spaces, self._lanes = copy.deepcopy(agent), spaces, np.arange(lanes)

    def seed(self, streams: list[int]) -> None:
        self._agents = [copy.deepcopy(self._original) for _ in self._lanes]

    def reset_episode(self, lane: int) -> None:
        if reset := getattr(self._agents[lane], "reset_episode", None):
            reset()

    def act(self, observations: np.ndarray, lanes: Lanes) -> tuple[np.ndarray, np.ndarray, float]:
        active, layout = self._lanes[lanes].tolist(), self._spaces.actions
        actions = layout.zeros(len(active))
        for row, lane in enumerate(active):
            action = self._agents[lane].act(self._spaces.observations.unpack(observations[lane]))
            try:
                actions[row] = layout.pack(action)
            except MisfitError as error:
                raise PacelineError(f"In copy {lane}, the {error}. Fix {type(self._original).__name__}.act.") from None
        return actions, layout.to_unit(actions), np.nan
