"""The policies of a run on a game, one by one: those that learn, and those that only play."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.lib.recfunctions import require_fields

from paceline.algorithms.base import Algorithm
from paceline.algorithms.registry import algorithm_from_json, algorithm_to_json, require_algorithm
from paceline.collect.players import RANDOM, is_random, make_side
from paceline.collect.scripted import is_scripted, require_agent
from paceline.collect.side import Side
from paceline.collect.table import Games, Table
from paceline.data.preprocess import Preprocess
from paceline.data.seeds import stream
from paceline.data.spaces import Spaces, Team
from paceline.envs.source import refuse_wrapper
from paceline.errors import PacelineError, name_of
from paceline.policy.agent import Agent
from paceline.policy.storage import build_policy, describe
from paceline.train.learning import Learning


class Pupil:
    """It keeps its rows until its own `rollout` is complete. Its steps are those of the rounds that gave it any."""

    def __init__(
        self,
        name: str,
        algorithm: Any,
        agents: Sequence[int],
        table: Table,
        masked_kinds: Sequence[int],
        seed: int,
        site: Any,
    ) -> None:
        roster, needs, self.name, self.player = table.roster, algorithm.needs, name, algorithm
        kind = roster.kind_played_by(name, agents)
        if needs.joint and roster.in_turns:
            raise PacelineError(f"{name_of(algorithm)} needs agents that act together, not in turns. Use MAPPO or DQN.")
        if needs.state and not roster.state_width:
            raise PacelineError(
                f"{name_of(algorithm)} needs the game's state, so the run must start with such a policy."
            )
        raw, senses = roster.kinds[kind], needs.senses
        senses = senses.located(raw.observation, in_info=kind in masked_kinds)
        if senses.agents == "auto":
            senses = replace(senses, agents=tuple(roster.agents[at] for at in np.flatnonzero(roster.kind_of == kind)))
        spaces = Spaces(raw.observation, raw.action, senses, Team(len(agents), roster.state_width * needs.state))
        lanes, watched = len(agents) * table.copies.count, table.watched
        turns, seed = len(roster.agents) if roster.in_turns else 1, stream(seed, f"policy {name}")
        if site.lagging and needs.max_lag is None:
            raise PacelineError(
                f"This run's samplers run ahead, which {name_of(algorithm)} cannot learn from. Use APPO."
            )
        placed = {"engine": site.engine, "lagging": site.lagging}
        self.learning = Learning(algorithm, spaces, lanes, seed, log_probs=watched, turns=turns, **placed)
        masks: Any = "required" if senses.mask == "info" else "optional" if needs.senses.mask is None else "unexpected"
        self.side = Side(name, self.learning.actor, spaces, agents, table.copies, masks, watched=watched, needs=needs)
        self.round_steps, self.frozen = needs.rollout * table.copies.count, False
        self._rows, self._steps, self._first_agents = list[np.ndarray](), 0, list(agents)

    def take_on(self, agents: Sequence[int]) -> None:
        self.side.take_on(agents)
        self.learning.widen(len(self.side.agents))

    def add_rows(self, games: Games) -> bool:
        """Gives whether it has learned."""
        self._rows += [] if (rows := games.rows.get(self.name)) is None or self.frozen else [rows]
        self._steps += games.steps
        if self._steps < self.round_steps:
            return False
        kept, steps, self._rows, self._steps = self._rows, self._steps, [], 0
        if kept:
            # Those from before a resume may have other columns.
            kept = [each if each.dtype == kept[-1].dtype else require_fields(each, kept[-1].dtype) for each in kept]
            self.learning.learn(
                kept[0] if len(kept) == 1 else np.concatenate(kept), steps, games.joining.get(self.name)
            )
        return bool(kept)

    def freeze(self) -> None:
        self.frozen, self._rows = True, []
        self.learning.actor.priorities = None
        self.learning.actor.set_policy(self.learning.policy)  # It may have been warming up at random.

    def agent(self) -> Agent:
        return self.learning.agent({})

    def state(self) -> dict[str, Any]:
        return {
            "first_agents": self._first_agents,
            "agents": self.side.agents.tolist(),
            "policy": describe(self.learning.policy),
            "learning": self.learning.state(),
            "waiting": (self._rows, self._steps),
            "frozen": self.frozen,
        }

    def restore(self, state: dict[str, Any], owner: str) -> None:
        self.learning.require_same_policy(state["policy"], owner)
        self.take_on(state["agents"])
        self.learning.restore(state["learning"], owner)
        self._rows, self._steps = state["waiting"]
        if state["frozen"]:
            self.freeze()


class Guest:
    """A saved agent, a scripted one or random play. It has no side until it has an agent."""

    frozen = True

    def __init__(self, name: str, player: Any, table: Table) -> None:
        self.name, self.player, self._table = name, player, table
        self.side: Side | None = None

    def take_on(self, agents: Sequence[int]) -> None:
        if self.side:
            self.side.take_on(agents)
        elif agents:
            self.side = make_side(self._table, self.name, self.player, agents, explore=True)

    def agent(self) -> Any:
        return self.player

    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = {"agents": self.side.agents.tolist() if self.side else []}
        if not is_scripted(self.player):
            state["saved"] = describe(self.player.policy), self.player.weights(), self.player.about
        return state

    def restore(self, state: dict[str, Any], owner: str) -> None:
        self.take_on(state["agents"])


def learns(player: Any) -> bool:
    return isinstance(player, Algorithm) or (isinstance(player, type) and hasattr(player, "update"))


def checked_player(name: str, player: Any) -> Any:
    try:
        if learns(player):
            require_algorithm(player)
            refuse_wrapper(player.needs.senses)
        elif not is_random(player):
            require_agent(player)
    except PacelineError as error:
        raise PacelineError(f"The policy {name!r}: {error}") from None
    return player


def player_to_json(player: Any) -> dict[str, Any]:
    if learns(player):
        return algorithm_to_json(player)
    return {
        "plays": RANDOM if is_random(player) else "scripted" if is_scripted(player) else "saved",
        "name": name_of(player),
    }


def player_from_json(stored: dict[str, Any], saved: Any, owner: str) -> Any:
    """`saved` is from a guest's state."""
    if "plays" not in stored:
        return algorithm_from_json(stored, owner)
    if stored["plays"] == RANDOM:
        return RANDOM
    advice = "files never import code. Pass it again, under its name in a dict of policies."
    if saved is None:
        raise PacelineError(f"{owner} is your own {stored['name']}, and {advice}")
    try:
        return Agent(
            build_policy(owner, saved[0], saved[1], {"network": None, "distribution": None}, Preprocess()), saved[2]
        )
    except PacelineError as error:
        raise PacelineError(f"{owner} has parts of your own, and {advice}") from error
