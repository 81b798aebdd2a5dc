"""Any object with `act(observation)`, as an actor for many lanes."""

import copy
import random
from collections.abc import Mapping
from typing import Any

import numpy as np

from paceline.data.layout import MisfitError
from paceline.data.masks import MASK
from paceline.data.recorder import Lanes
from paceline.data.spaces import Spaces
from paceline.errors import PacelineError, name_of
from paceline.files.plain import is_plain
from paceline.policy.agent import Agent


def is_scripted(agent: Any) -> bool:
    return type(agent) is not Agent or "act" in vars(agent)


def require_agent(agent: Any) -> None:
    if isinstance(agent, type) or not callable(getattr(agent, "act", None)):
        raise PacelineError(
            f"An agent must be an object with an act(observation) method, got {agent!r:.80}. "
            "For a saved policy, use load(path)."
        )


class ScriptedActor:
    """Each lane has its own deep copy of the object, so that its state belongs to one environment."""

    def __init__(self, agent: Any, spaces: Spaces, copies: int, *, explore: bool) -> None:
        require_agent(agent)
        self.original, self.spaces, self._copies = copy.deepcopy(agent), spaces, copies
        self.explore = explore and isinstance(agent, Agent)

    def seed(self, streams: list[int]) -> None:
        self._agents: list[Any] = []
        self.widen(streams)

    def widen(self, streams: list[int]) -> None:
        """Adds lanes, to make one for each stream."""
        self._lanes = np.arange(len(streams))
        for bits in streams[len(self._agents) :]:
            self._agents.append(agent := copy.deepcopy(self.original))
            if isinstance(agent, Agent):
                agent._actor.seed([bits])

    def state(self) -> list[dict[str, Any]]:
        """Each object's attributes that are plain data or random generators. The rest are taken not to change."""
        states = [
            {name: _stored(value) for name, value in getattr(each, "__dict__", {}).items()} for each in self._agents
        ]
        return [{name: copy.deepcopy(value) for name, value in own.items() if is_plain(value)} for own in states]

    def restore(self, state: list[dict[str, Any]]) -> None:
        for agent, own in zip(self._agents, state, strict=True):
            for name, (is_generator, value) in own.items():
                vars(agent)[name] = _generator(*value) if is_generator else value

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
                raise PacelineError(
                    f"In copy {lane % self._copies}, the {error}. Fix {name_of(self.original)}.act."
                ) from None
        return actions, layout.to_unit(actions), np.nan

    def _others(self, rows: Mapping[str, np.ndarray], lane: int) -> dict[str, Any]:
        """What a subclass of `Agent` is given beside the observation, where its policy needs it."""
        senses, others = self.spaces.senses, dict[str, Any]({"explore": True} if self.explore else {})
        if senses.mask == "info":
            others[MASK] = rows["view"][MASK][lane].copy()
        return others | ({"reward": rows["reward"].item(lane)} if senses.previous_reward else {})


def _stored(value: Any) -> tuple[bool, Any]:
    if type(value) is random.Random:
        return True, ("Random", value.getstate())
    if type(value) is np.random.RandomState:
        return True, ("RandomState", value.get_state())
    if type(value) is np.random.Generator and type(value.bit_generator) is np.random.PCG64:
        return True, ("Generator", value.bit_generator.state)
    return False, value


def _generator(kind: str, state: Any) -> Any:
    generator: Any = {"Random": random.Random, "RandomState": np.random.RandomState}.get(kind, np.random.default_rng)()
    if kind == "Generator":
        generator.bit_generator.state = state
    else:
        (generator.setstate if kind == "Random" else generator.set_state)(state)
    return generator
