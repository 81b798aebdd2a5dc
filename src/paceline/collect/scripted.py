"""Any object with `act(observation)`, as an actor for many lanes."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from paceline.data.layout import MisfitError
from paceline.data.masks import MASK
from paceline.data.recorder import Lanes
from paceline.data.spaces import Spaces
from paceline.errors import PacelineError
from paceline.policy.agent import Agent


class ScriptedActor:
    """Each lane has its own deep copy of the object, so that its state belongs to one environment."""

    def __init__(self, agent: Any, spaces: Spaces, lanes: int, *, explore: bool) -> None:
        if isinstance(agent, type) or not callable(getattr(agent, "act", None)):
            raise PacelineError(
                f"An agent must be an object with an act(observation) method, got {agent!r:.80}. "
                "For a saved policy, use load(path)."
            )
        self._original, self.spaces, self._lanes = copy.deepcopy(agent), spaces, np.arange(lanes)
        self._explore = explore and isinstance(agent, Agent)

    def seed(self, streams: list[int]) -> None:
        self._agents = [copy.deepcopy(self._original) for _ in self._lanes]
        for agent, bits in zip(self._agents, streams, strict=True):
            if isinstance(agent, Agent):
                agent._actor.seed([bits])

    def reset_episode(self, lane: int) -> None:
        if reset := getattr(self._agents[lane], "reset_episode", None):
            reset()

    def act(self, rows: Mapping[str, np.ndarray], lanes: Lanes) -> tuple[np.ndarray, np.ndarray, float]:
        active, layout = self._lanes[lanes].tolist(), self.spaces.actions
        actions = layout.zeros(len(active))
        for row, lane in enumerate(active):
            action = self._agents[lane].act(
                self.spaces.observations.unpack(rows["observation"][lane]), **self._others(rows, lane)
            )
            try:
                actions[row] = layout.pack(action)
            except MisfitError as error:
                raise PacelineError(f"In copy {lane}, the {error}. Fix {type(self._original).__name__}.act.") from None
        return actions, layout.to_unit(actions), np.nan

    def _others(self, rows: Mapping[str, np.ndarray], lane: int) -> dict[str, Any]:
        """What a subclass of `Agent` is given beside the observation, where its policy needs it."""
        senses, others = self.spaces.senses, dict[str, Any]({"explore": True} if self._explore else {})
        if senses.mask == "info":
            others[MASK] = rows["view"][MASK][lane].copy()
        return others | ({"reward": rows["reward"].item(lane)} if senses.previous_reward else {})
