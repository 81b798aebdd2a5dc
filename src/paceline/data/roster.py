"""The agents of a game, and the one record in which a step shows what each of them saw and got."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

from paceline.data.masks import Masks
from paceline.data.spaces import Spaces
from paceline.data.view import Senses
from paceline.errors import PacelineError

AgentId = str | int

MOST_AGENTS = 10_000
# An agent's flags at a step. With none, it saw nothing new.
DUE, TERMINATED, TRUNCATED = 1, 2, 4


class Roster:
    """Agents that one policy could play are of one `kind`, and their values lie side by side in a record."""

    def __init__(self, spaces: Mapping[Any, tuple[Space, Space]], state_width: int, *, in_turns: bool) -> None:
        if not 0 < len(spaces) <= MOST_AGENTS:
            raise PacelineError(f"A game must have 1 to {MOST_AGENTS:,} possible agents, but lists {len(spaces):,}.")
        self.agents: tuple[AgentId, ...] = tuple(map(_plain_id, spaces))
        if len({type(agent) for agent in self.agents}) > 1:
            raise PacelineError(f"Agents' ids must be all text or all numbers, got {self.names(range(len(spaces)))}.")
        self.state_width, self.in_turns = state_width, in_turns
        self.kinds: list[Spaces] = []
        self.kind_of = np.array([self._kind(agent, *pair) for agent, pair in spaces.items()])
        sizes = np.bincount(self.kind_of).tolist()
        self.place_of = np.zeros(len(spaces), np.int64)  # Among the agents of its kind.
        self.place_of[np.argsort(self.kind_of, kind="stable")] = np.concatenate([np.arange(size) for size in sizes])
        self.info_masks = [_info_masks(kind) for kind in self.kinds]

        count = len(self.agents)
        seen: list[Any] = [("reward", np.float64, (count,)), ("flags", np.uint8, (count,))]
        seen += [("has_mask", bool, (count,)), ("state", np.float32, (state_width,))]
        done = []
        for number, (kind, masks, size) in enumerate(zip(self.kinds, self.info_masks, sizes, strict=True)):
            seen.append((f"observation {number}", kind.observations.dtype, (size,)))
            seen.append((f"mask {number}", np.uint8, (size, masks.size if masks else 0)))
            done.append((f"action {number}", kind.actions.dtype, (size,)))
        self.record_dtype, self.action_dtype = np.dtype(seen, align=True), np.dtype(done, align=True)

    def records(self, observations: np.ndarray) -> np.ndarray:
        """A game's observations, which travel as bytes, with their fields."""
        return observations.view(self.record_dtype)[..., 0]

    def names(self, agents: Iterable[int]) -> str:
        """For a message."""
        names = [repr(self.agents[agent]) for agent in agents]
        return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")

    def kind_played_by(self, policy: str, agents: Iterable[int]) -> int:
        by_kind: dict[int, list[int]] = {}
        for agent in agents:
            by_kind.setdefault(self.kind_of.item(agent), []).append(agent)
        if len(by_kind) > 1:
            found = "; ".join(f"{self.names(own)}: {self.kinds[kind]}" for kind, own in by_kind.items())
            raise PacelineError(
                f"The policy {policy!r} would play agents with different spaces ({found}). "
                "Give each kind a policy of its own with policy_for (--policy-for)."
            )
        return next(iter(by_kind))

    def require_match(self, other: "Roster", owner: str, other_owner: str) -> None:
        if self.agents != other.agents:
            ours, theirs = (each.names(range(len(each.agents))) for each in (self, other))
            raise PacelineError(f"{owner} has the agents {ours}, but {other_owner} has {theirs}. Use the same game.")
        for kinds, agent in dict(zip(zip(self.kind_of, other.kind_of, strict=True), self.agents, strict=True)).items():
            self.kinds[kinds[0]].require_match(other.kinds[kinds[1]], f"{owner}'s agent {agent!r}", other_owner)

    def _kind(self, agent: AgentId, observation: Space, action: Space) -> int:
        for number, kind in enumerate(self.kinds):
            if (kind.observation, kind.action) == (observation, action):
                return number
        try:
            spaces = Spaces.raw(observation, action)
        except PacelineError as error:
            raise PacelineError(f"The agent {agent!r}: {error}") from None
        if (number := next((n for n, kind in enumerate(self.kinds) if not kind.mismatch(spaces)), -1)) < 0:
            self.kinds.append(spaces)
        return number % len(self.kinds)


class GameSpace(Box):
    """The bytes of a record. It takes the roster along to wherever the spaces go."""

    def __init__(self, roster: Roster) -> None:
        super().__init__(0, 255, (roster.record_dtype.itemsize,), np.uint8)
        self.roster = roster

    def __eq__(self, other: object) -> bool:
        return self is other

    def __repr__(self) -> str:
        return f"a game of {self.roster.names(range(len(self.roster.agents)))}"


def _info_masks(kind: Spaces) -> Masks | None:
    """For masks beside the observation, if there could be any."""
    possible = kind.actions.has_choices and not Senses().located(kind.observation).mask
    return Masks(kind.actions) if possible else None


def _plain_id(agent: Any) -> AgentId:
    if not isinstance(agent, str | int | np.integer):
        raise PacelineError(f"An agent's id must be text or a whole number, got {agent!r:.80}.")
    return str.__str__(agent) if isinstance(agent, str) else int(agent)
