"""All the policies of a run on a game. To the round, it is what `Learning` is for one agent."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from paceline.collect.seating import OPPONENT, Fixed, policy_name, read_policy_for, require_distinct
from paceline.collect.self_play import League, PoolActor
from paceline.collect.side import Side
from paceline.collect.table import Games, Table
from paceline.data.batch import DEFAULT_POLICY
from paceline.data.stats import FrozenDict
from paceline.envs.copies import Copies
from paceline.errors import PacelineError, name_of, refuse_unknown
from paceline.policy.acting import PolicyActor
from paceline.policy.agent import Agent
from paceline.train.config import RunConfig
from paceline.train.members import Guest, Pupil, checked_player, learns, player_from_json, player_to_json
from paceline.train.site import Site


class Cast:
    """`mapping` has each agent's policy for new games. With `several`, policies go by name in files and reports."""

    def __init__(
        self, config: RunConfig, site: Site, copies: Copies, stored: dict[str, Any] | None, owner: str
    ) -> None:
        self._config, self._site, self._roster = config, site, copies.spaces.roster
        self.members: dict[str, Any] = {}
        self.steps = self.changes = self._past_updates = 0
        self._learned, self._removed = list[str](), list[str]()
        self._masked_kinds: list[int] = stored["masked_kinds"] if stored else _kinds_with_masks(copies)
        self.several, self.first_mapping, players = self._resumed(stored, owner) if stored else self._given()
        self.mapping: tuple[str, ...] = stored["mapping"] if stored else self.first_mapping
        self.league = config.self_play and League(config.self_play, self.mapping, config.seed)
        watched = config.hooks.watch_episodes or config.hooks.watch_batches
        self.table = Table(copies, self.league or Fixed(self.mapping, ()), watched=watched)
        for name, player in players.items():
            own = stored["members"][name] if stored else {}
            member = self.members[name] = self._member(name, player, own.get("first_agents") or self._agents_of(name))
            if stored:
                member.restore(own, f"{owner}, for the policy {name!r},")
        self._seat()
        if self.league:
            self._seat_pool(self.league)
        if stored:
            self.steps, self.changes, self._past_updates, self._learned, self._removed = stored["counts"]
            if self.league:
                self.league.restore(stored["league"])
        elif not self.pupils:
            raise PacelineError("None of the policies learns. Give one an algorithm, or use evaluate.")
        else:
            self._prepare([])

    @property
    def pupils(self) -> dict[str, Pupil]:
        return {name: member for name, member in self.members.items() if isinstance(member, Pupil)}

    @property
    def round_steps(self) -> int:
        """Those of the shortest rollout."""
        return min((pupil.round_steps for pupil in self.pupils.values()), default=self.table.copies.count * 128)

    @property
    def updates(self) -> int:
        return self._past_updates + sum(pupil.learning.updates for pupil in self.pupils.values())

    @property
    def owed(self) -> int:
        return sum(pupil.learning.owed for pupil in self.pupils.values())

    @property
    def losses(self) -> FrozenDict:
        """Of the policies that learned in the latest round."""
        each = {name: self.members[name].learning.losses for name in self._learned if name in self.members}
        return FrozenDict(
            {f"{name}/{key}" if self.several else key: loss for name, own in each.items() for key, loss in own.items()}
        )

    def learn(self, games: Games) -> None:
        self.steps += games.steps
        self._learned = [name for name, own in self.pupils.items() if own.add_rows(games)]
        self._prepare(games.results)

    def learn_more(self) -> None:
        next(pupil for pupil in self.pupils.values() if pupil.learning.owed).learning.learn_more()

    def parts(self) -> dict[str, list[Any]]:
        return {name: [self._roster.agents[agent] for agent in self._agents_of(name)] for name in self.members}

    def players(self, about: dict[str, Any]) -> dict[str, Any]:
        """Each policy as it is now. An `Agent` is told `about`, and its part in this run."""
        players, parts = {name: member.agent() for name, member in self.members.items()}, self.parts()
        for name, player in players.items():
            if type(player) is Agent:
                part = {"steps": self.steps, "agents": parts[name]}
                part |= {"seats": list(self.mapping)} if self.league else {"frozen": self.members[name].frozen}
                players[name] = player.for_agent(None)
                players[name].about = about | part
        return players

    def add(self, name: Any, player: Any, policy_for: Any) -> None:
        require_distinct([*self._changeable(), name := policy_name(name)])
        mapping = self._remapped(policy_for, [*self.members, name])
        agents = [agent for agent, own in enumerate(mapping) if own == name]
        self._change(self.members | {name: self._member(name, checked_player(name, player), agents)}, mapping)

    def freeze(self, name: str) -> None:
        refuse_unknown([name], self._changeable(), "policy")
        if not self.members[name].frozen:
            self.members[name].freeze()
            self._change(self.members, self.mapping)

    def remove(self, name: str, policy_for: Any) -> None:
        refuse_unknown([name], self._changeable(), "policy")
        gone, rest = self.members[name], {other: member for other, member in self.members.items() if other != name}
        self._change(rest, self._remapped(policy_for, list(rest)))
        self._past_updates += gone.learning.updates if isinstance(gone, Pupil) else 0
        self._removed.append(name)

    def reassign(self, policy_for: Any) -> None:
        if (mapping := self._remapped(policy_for, self._changeable())) != self.mapping:
            self._change(self.members, mapping)

    def state(self) -> dict[str, Any]:
        return {
            "game": [
                list(self._roster.agents),
                [kind.to_json() for kind in self._roster.kinds],
                self._roster.state_width,
            ],
            "several": self.several,
            "first_mapping": self.first_mapping,
            "mapping": self.mapping,
            "masked_kinds": self._masked_kinds,
            "players": {name: player_to_json(member.player) for name, member in self.members.items()},
            "members": {name: member.state() for name, member in self.members.items()},
            "counts": (self.steps, self.changes, self._past_updates, self._learned, self._removed),
            "league": self.league and self.league.state(),
        }

    def _given(self) -> tuple[bool, tuple[str, ...], dict[str, Any]]:
        """In self-play, the mapping is of seats."""
        given, policy_for = self._config.algorithm, self._config.policy_for
        if isinstance(given, Mapping):
            return True, read_policy_for(self._roster, policy_for, given), dict(given)
        if self._config.self_play:
            return False, read_policy_for(self._roster, policy_for, None), {DEFAULT_POLICY: given}
        if policy_for is None:
            return False, (DEFAULT_POLICY,) * len(self._roster.agents), {DEFAULT_POLICY: given}
        require_distinct(players := dict.fromkeys(mapping := read_policy_for(self._roster, policy_for, None), given))
        return True, mapping, players

    def _resumed(self, stored: dict[str, Any], owner: str) -> tuple[bool, tuple[str, ...], dict[str, Any]]:
        """What the user passes again takes the place of what the checkpoint has."""
        roster, given, policy_for = self._roster, self._config.algorithm, self._config.policy_for
        if stored["game"] != [list(roster.agents), [kind.to_json() for kind in roster.kinds], roster.state_width]:
            raise PacelineError(
                f"The run in {owner} had the agents {stored['game'][0]}, and {self._config.name} has others, "
                "or other spaces. Pass the game that it was trained on."
            )
        if policy_for is not None and read_policy_for(roster, policy_for, None) != stored["first_mapping"]:
            raise PacelineError(f"The run in {owner} began with another policy_for. Resume with that, then reassign.")
        had, removed = stored["players"], stored["counts"][-1]
        if not isinstance(given, Mapping):
            first = set(stored["first_mapping"]).difference(removed) if stored["several"] else had
            given = dict.fromkeys(first, given)
        if new := [name for name in given if name not in had and name not in removed]:
            raise PacelineError(f"The run in {owner} has no policy {new[0]!r}. Resume without it, then use add_policy.")
        players = {}
        for name, described in had.items():
            own, label = stored["members"][name], f"The policy {name!r} in {owner}"
            player = given.get(name) if name not in removed or described.get("plays") else None
            if player is not None and _kind(player_to_json(player)) != _kind(described):
                raise PacelineError(f"{label} was {_kind(described)}, not {_kind(player_to_json(player))}.")
            if isinstance(player, Agent) and "saved" in own and not _same(player.weights(), own["saved"][1]):
                player = None  # Its file has changed since.
            players[name] = player_from_json(described, own.get("saved"), label) if player is None else player
        return stored["several"], stored["first_mapping"], players

    def _agents_of(self, name: str) -> list[int]:
        return [agent for agent, own in enumerate(self.mapping) if own == name or self.league]

    def _member(self, name: str, player: Any, agents: list[int]) -> Pupil | Guest:
        if not learns(player):
            return Guest(name, player, self.table)
        if not agents:
            raise PacelineError(f"The policy {name!r} plays no agent, so it cannot learn. Give it one with policy_for.")
        player = self.league.settings.applied_to(player) if self.league else player
        return Pupil(name, player, agents, self.table, self._masked_kinds, self._config.seed, self._site)

    def _changeable(self) -> list[str]:
        if not self.several:
            raise PacelineError("Policies can change only in a run that has them by name: Trainer({name: algorithm}).")
        return list(self.members)

    def _remapped(self, policy_for: Any, known: list[str]) -> tuple[str, ...]:
        """A dict need name only the agents that change."""
        if policy_for is None or isinstance(policy_for, Mapping):
            had = {
                str(agent): name for agent, name in zip(self._roster.agents, self.mapping, strict=True) if name in known
            }
            policy_for = had | {str(agent): name for agent, name in (policy_for or {}).items()}
        return read_policy_for(self._roster, policy_for, known)

    def _change(self, members: dict[str, Any], mapping: tuple[str, ...]) -> None:
        """Nothing changes unless all can."""
        for name, agents in Fixed(mapping, ()).agents().items():
            member = members[name]
            had = member.side.agents.tolist() if member.side else []
            self._roster.kind_played_by(name, had + agents)
            if isinstance(member, Guest):
                Guest(name, member.player, self.table).take_on(agents)
            elif member.learning.needs.joint and not set(agents) <= set(had):
                raise PacelineError(
                    f"The team of {name!r} cannot grow, since {name_of(member.player)} values it whole."
                )
        self.members, self.mapping, self.changes = members, mapping, self.changes + 1
        self._seat()

    def _seat(self) -> None:
        for name, member in self.members.items():
            member.take_on(self._agents_of(name))
        self.table.sides = {name: side for name, side in self.table.sides.items() if name in self.members}
        for name, member in self.members.items():
            if member.side and name not in self.table.sides:
                self.table.add(member.side)
        if not self.league:
            self.table.seating = Fixed(self.mapping, [name for name, own in self.members.items() if not own.frozen])

    def _seat_pool(self, league: League) -> None:
        table, own = self.table, self.members[DEFAULT_POLICY]
        actor = PolicyActor(
            league.as_opponent(own.learning.policy), own.learning.lanes, explore=True, log_probs=table.watched
        )
        pool = PoolActor(table, actor)
        table.add(
            Side(
                OPPONENT,
                pool,
                own.side.spaces,
                own.side.agents,
                table.copies,
                own.side.mask_rule,
                watched=table.watched,
            )
        )

    def _prepare(self, results: list) -> None:
        if self.league:
            self.league.prepare(self.members[DEFAULT_POLICY].learning.policy, self.steps, results, self.table)


def _kinds_with_masks(copies: Copies) -> list[int]:
    """Those of which an agent has a mask in its `info` at the first reset."""
    roster = copies.spaces.roster
    if not any(roster.info_masks):
        return []
    given = [roster.records(np.asarray(begun.observation))["has_mask"] for begun in copies.first_resets()]
    return sorted({kind for has_mask in given for kind in roster.kind_of[has_mask].tolist()})


def _kind(described: dict[str, Any]) -> str:
    return described.get("plays", described["name"])


def _same(ours: dict[str, np.ndarray], theirs: dict[str, np.ndarray]) -> bool:
    return ours.keys() == theirs.keys() and all(np.array_equal(ours[name], theirs[name]) for name in ours)
