"""Seats players that do not learn at a table: saved agents, scripted ones and random play."""

import inspect
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import equinox as eqx

from paceline.collect.scripted import ScriptedActor, is_scripted
from paceline.collect.seating import OPPONENT, Fixed, Seating, Swapping, by_name, read_policy_for
from paceline.collect.side import Side
from paceline.collect.table import Table
from paceline.data.batch import DEFAULT_POLICY
from paceline.data.masks import MASK
from paceline.data.roster import Roster
from paceline.data.spaces import Spaces, Team
from paceline.data.view import Senses
from paceline.envs.copies import Copies
from paceline.envs.source import refuse_wrapper
from paceline.maths import Distribution
from paceline.networks.actors import uniform
from paceline.policy.acting import PolicyActor
from paceline.policy.agent import Agent
from paceline.policy.policy import Policy

RANDOM = "random"


class _Uniform(eqx.Module):
    spaces: Spaces = eqx.field(static=True)

    def __call__(self, vector: Any) -> Distribution:
        return uniform(self.spaces.actions, len(vector))


def is_random(player: Any) -> bool:
    return isinstance(player, str) and player == RANDOM


def make_side(table: Table, name: str, player: Any, agents: Sequence[int], *, explore: bool) -> Side:
    roster, lanes = table.roster, len(agents) * table.copies.count
    kind = roster.kinds[roster.kind_played_by(name, agents)]
    masked = Senses().located(kind.observation, in_info=kind.actions.has_choices)
    if isinstance(player, Agent):
        spaces = player.policy.spaces
        refuse_wrapper(spaces.senses)
        spaces.require_match(kind, f"The policy {name!r}", f"its agent {roster.names(agents[:1])}")
    elif is_random(player) or (masked.mask == "info" and _takes_mask(player)):
        spaces = kind.sensing(masked)
    else:
        spaces = kind
    actor: Any
    if is_random(player):
        actor = PolicyActor(Policy.of(spaces, _Uniform(spaces)), lanes, explore=True, log_probs=table.watched)
    elif is_scripted(player):
        actor = ScriptedActor(player, spaces, table.copies.count, explore=explore)
    else:
        actor = PolicyActor(player.policy, lanes, explore=explore, log_probs=table.watched)
    in_game = Spaces(spaces.observation, spaces.action, spaces.senses, Team(len(agents)))
    masks: Any = "required" if isinstance(player, Agent) else "optional"
    return Side(name, actor, in_game, agents, table.copies, masks, watched=table.watched)


def open_table(copies: Copies, players: Mapping[str, Any], seating: Seating, *, explore: bool, watched: bool) -> Table:
    table = Table(copies, seating, watched=watched)
    for name, agents in seating.agents().items():
        table.add(make_side(table, name, players[name], agents, explore=explore))
    return table


def plan_seats(roster: Roster, given: Any, policy_for: Any, opponent: Any) -> tuple[dict[str, Any], Seating]:
    """From a user's one player or dict of them. Saved agents play the agents that they were trained as.

    An `opponent` plays the agents that have no policy. If one player has them all, the two swap seats.
    """
    several = isinstance(given, Mapping)
    players = by_name(given) if several else {DEFAULT_POLICY: given}
    abouts = {name: player.about for name, player in players.items() if isinstance(player, Agent)}
    claims = [(agent, name) for name, about in abouts.items() for agent in about.get("agents", ())]
    claimed = Counter(agent for agent, _ in claims)
    trained_as = {agent: name for agent, name in claims if claimed[agent] == 1 and agent in roster.agents}
    if opponent is not None and not several and len(trained_as) in (0, len(roster.agents)):
        stored = abouts.get(DEFAULT_POLICY, {}).get("seats", ())
        seats = dict(zip(roster.agents, stored, strict=True)) if trained_as and stored else None
        called = RANDOM if is_random(opponent) else OPPONENT
        seating = Swapping(
            read_policy_for(roster, seats if policy_for is None else policy_for, None), DEFAULT_POLICY, called
        )
        return players | {OPPONENT: opponent}, seating

    partial, trained = opponent is not None, [name for name, about in abouts.items() if "agents" in about]
    if policy_for is None and (several or partial) and trained_as:
        policy_for = trained_as | {agent: str(agent) for agent in roster.agents if str(agent) in players}
        if len(others := players.keys() - {*policy_for.values(), *trained}) == 1 and not partial:
            policy_for = dict.fromkeys(roster.agents, *others) | policy_for
    if policy_for is None and not (several or abouts) and len(roster.kinds) > 1:  # It needs no spaces of its own.
        policy_for = {
            agent: f"{DEFAULT_POLICY} {kind}" for agent, kind in zip(roster.agents, roster.kind_of, strict=True)
        }
    names = read_policy_for(roster, policy_for, players if several or policy_for is None else None, partial=partial)
    if not several:
        players = dict.fromkeys(filter(None, names), given)
    scored = [name for name, player in players.items() if isinstance(player, Agent) and not player.about.get("frozen")]
    stand_ins = [f"{OPPONENT} {kind}" if len(roster.kinds) > 1 else OPPONENT for kind in roster.kind_of]
    names = tuple(name or stand_in for name, stand_in in zip(names, stand_ins, strict=True))
    return dict.fromkeys(stand_ins, opponent) | players, Fixed(names, scored or (players if partial else ()))


def _takes_mask(player: Any) -> bool:
    return callable(act := getattr(player, "act", None)) and MASK in inspect.signature(act).parameters
