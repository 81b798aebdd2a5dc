"""Q-learning for a team: VDN (Sunehag et al., 2018) and QMIX (Rashid et al., 2018).

The team's value rises with each agent's, so each can choose greedily on its own observation.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from paceline.algorithms.base import Needs, Update
from paceline.algorithms.q_learning import ValueSettings, dueling_setting, epsilon_at, shaken, value_policy
from paceline.algorithms.teams import apart, standardized
from paceline.algorithms.transitions import Transitions
from paceline.data.spaces import Spaces, Team
from paceline.data.team import ABSENT, JOINING
from paceline.data.trajectory import Trajectory
from paceline.maths import Moments
from paceline.maths.random import generator
from paceline.networks.mlp import MLP
from paceline.networks.packed import Packed
from paceline.networks.torso import flatten
from paceline.policy.policy import Policy
from paceline.settings import setting

Values = Float[Array, "row agent"]
GlobalState = Float[Array, "row state"]


class Sum(eqx.Module):
    def __call__(self, values: Values, state: GlobalState) -> Float[Array, " row"]:
        return values.sum(1)


class Mixer(eqx.Module):
    """One hidden layer, whose weights are made from the state and are never negative (section 4)."""

    first: MLP
    first_bias: MLP
    second: MLP
    second_bias: MLP

    def __init__(self, team: Team, width: int, hidden: tuple[int, ...], rng: np.random.Generator) -> None:
        self.first = MLP((team.state_width, *hidden, team.size * width), "relu", rng)
        self.first_bias = MLP((team.state_width, width), "relu", rng)
        self.second = MLP((team.state_width, *hidden, width), "relu", rng)
        self.second_bias = MLP((team.state_width, width, 1), "relu", rng)

    def __call__(self, values: Values, state: GlobalState) -> Float[Array, " row"]:
        weights = jnp.abs(self.first(state)).reshape(*values.shape, -1)
        hidden = jax.nn.elu((values[:, :, None] * weights).sum(1) + self.first_bias(state))
        return (hidden * jnp.abs(self.second(state))).sum(1) + self.second_bias(state)[:, 0]


class State(NamedTuple):
    policy: Policy
    mixer: Packed
    targets: tuple[Packed, Packed]
    optimizer: Any
    moments: Moments  # Of the global state.


@dataclass(frozen=True, kw_only=True)
class TeamValues(ValueSettings):
    """Unlike the papers, replay draws steps or short sequences, not whole episodes, and the loss is Huber's."""

    dueling: bool = dueling_setting(True)

    def start(self, spaces: Spaces, mixer: Any, rng: np.random.Generator) -> State:
        policy, mixer = value_policy(self, spaces, rng, "dueling" if self.dueling else "values"), Packed.of(mixer)
        networks = policy.network, mixer
        return State(policy, mixer, networks, self.descent().init(networks), Moments.start(spaces.team.state_width))

    def observe(self, state: State, fresh: Trajectory) -> State:
        agents = apart(fresh)
        policy = state.policy.having_seen(*flatten((agents.observation, agents.valid)))
        moments = state.moments.update(*flatten((fresh.observation["state"], fresh.valid)))
        return state._replace(policy=policy, moments=moments)

    def update(self, state: State, trajectories: Mapping[str, Trajectory], steps: Array, key: PRNGKeyArray) -> Update:
        rows, policy = self.transitions(trajectories["replayed"]), state.policy
        (now, later), (agents, joining) = rows.views, _by_agent(rows)
        target_latent = agents.latents(policy, state.targets[0], joining)[1]

        def team_value(mixer: Packed, values: Array, seen: dict[str, Array]) -> Array:
            values = jnp.where(seen["status"] == ABSENT, 0, values.reshape(seen["status"].shape))
            return mixer.module(values, standardized(state.moments, seen["state"]))

        def loss(networks: tuple[Packed, Packed]) -> tuple[Array, tuple[Any, Array]]:
            network, mixer = networks
            latent, next_latent = agents.latents(policy, network, joining)
            network, chooser, valuer = shaken(key, network, network, state.targets[0])
            next_values = valuer.head(target_latent)
            best = (chooser.head(next_latent) if self.double else next_values).mode()
            target = rows.reward + rows.discount * team_value(state.targets[1], next_values.value_of(best), later)
            taken = jnp.where(agents.valid, network.head(latent).value_of(agents.action), 0)
            return self.td_loss(rows, team_value(mixer, taken, now), target)  # QMIX, eq. 6.

        networks = policy.network, state.mixer
        (network, mixer), targets, optimizer, losses, errors = self.descend(
            loss, networks, state.targets, state.optimizer, steps
        )
        policy = replace(policy, network=network, epsilon=epsilon_at(self, steps))
        losses["epsilon"] = policy.epsilon
        return State(policy, mixer, targets, optimizer, state.moments), losses, errors


@dataclass(frozen=True, kw_only=True)
class VDN(TeamValues):
    """Off-policy, for a team with whole-number actions. The team's value is the sum of its agents'."""

    @property
    def needs(self) -> Needs:
        return replace(self.usual_needs, joint=True)

    def init(self, spaces: Spaces, key: PRNGKeyArray) -> State:
        return self.start(spaces, Sum(), generator(key))


@dataclass(frozen=True, kw_only=True)
class QMIX(TeamValues):
    """Off-policy, for a team with whole-number actions. The global state decides how its agents' values are mixed."""

    mixer_width: int = setting(32, "width of the mixing layer", at_least=1, at_most=4_096)
    mixer_hidden: tuple[int, ...] = setting((64,), "layer widths of the networks that make its weights", at_least=1)

    @property
    def needs(self) -> Needs:
        return replace(self.usual_needs, joint=True, state=True)

    def init(self, spaces: Spaces, key: PRNGKeyArray) -> State:
        rng = generator(key)
        return self.start(spaces, Mixer(spaces.team, self.mixer_width, self.mixer_hidden, rng), rng)


def _by_agent(rows: Transitions) -> tuple[Transitions, Array]:
    """The same transitions with a row for each agent, and which agents join at each drawn row's next observation."""
    drawn, status = apart(rows.drawn), rows.drawn.next_observation["status"]
    action, valid = flatten(jax.tree.map(lambda column: column[: rows.starts], (drawn.action, drawn.valid)))
    agents = rows._replace(drawn=drawn, action=action, last=rows.last.repeat(status.shape[2]), valid=valid)
    return agents, status.reshape(len(status), -1) == JOINING
