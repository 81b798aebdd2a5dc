"""Posterior sampling for reinforcement learning (Strens, 2000; Osband et al., 2013)."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Discrete
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from paceline.algorithms.base import Needs, Update
from paceline.data.spaces import Spaces
from paceline.data.trajectory import Trajectory
from paceline.data.view import Senses
from paceline.errors import PacelineError
from paceline.maths.continuous import dirichlet
from paceline.maths.random import generator
from paceline.networks.features import Features
from paceline.networks.heads import Architecture
from paceline.networks.packed import Packed
from paceline.networks.torso import flatten
from paceline.policy.policy import Policy
from paceline.settings import Settings, setting

MOST_TRANSITIONS, MOST_SWEEPS = 4_000_000, 10_000
Table = Float[Array, "state action"]


class State(NamedTuple):
    policy: Policy
    counts: Any  # [state, action, next state], where the last next state is termination.
    rewards: Any  # [state, action]: their sum.
    allowed: Any  # [state, action]: by the latest mask that was seen there.


@dataclass(frozen=True, kw_only=True)
class PSRL(Settings):
    """For small Discrete observations and actions. It explores by acting as is best in a world drawn from its beliefs.

    Unlike the papers, a world is drawn for each round, not each episode, and is planned in with a discount.
    """

    gamma: float = setting(0.99, "discount", at_least=0, below=1)
    rollout: int = setting(32, "steps of each copy in a round", at_least=1)
    masks: bool = setting(True, "obey the action_mask of the observation or of info")
    prior_visits: float = setting(1.0, "imagined visits of each state and action, spread over all outcomes", above=0)
    reward_mean: float = setting(0.0, "what an untried action is expected to pay")
    reward_std: float = setting(1.0, "how unsure that is, and how noisy rewards are taken to be", above=0)
    tolerance: float = setting(1e-3, "planning stops when no value changes by more", above=0)

    @property
    def needs(self) -> Needs:
        return Needs(self.rollout, senses=Senses(mask="auto" if self.masks else None))

    def init(self, spaces: Spaces, key: PRNGKeyArray) -> State:
        seen = [leaf for _, leaf in spaces.view.seen.leaves]
        if not (len(seen) == 1 and isinstance(seen[0], Discrete) and isinstance(spaces.action, Discrete)):
            raise PacelineError(f"PSRL needs Discrete observations and actions, got {spaces}. Use DQN or PPO.")
        shape = int(seen[0].n), int(spaces.action.n)
        if (size := shape[0] ** 2 * shape[1]) > MOST_TRANSITIONS:
            raise PacelineError(
                f"PSRL's model would have {size:,} transitions; the limit is {MOST_TRANSITIONS:,}. Use DQN."
            )
        policy = Policy.of(spaces, Architecture("posterior", (), "relu").build(spaces, generator(key)))
        return State(
            policy, np.zeros((*shape, shape[0] + 1), np.float32), np.zeros(shape, np.float32), np.ones(shape, bool)
        )

    def policy(self, state: State) -> Policy:
        return state.policy

    def update(self, state: State, trajectories: Mapping[str, Trajectory], steps: Array, key: PRNGKeyArray) -> Update:
        rows, policy, end = flatten(trajectories["fresh"]), state.policy, len(state.rewards)
        now, later = (Features.of(policy.features(views)) for views in (rows.observation, rows.next_observation))
        # A time limit is not an outcome, so a truncated row leads where it led.
        here, there = now.vector.argmax(1), jnp.where(rows.terminated, end, later.vector.argmax(1))
        counts = jnp.asarray(state.counts).at[here, rows.action, there].add(rows.valid.astype(jnp.float32))
        rewards = jnp.asarray(state.rewards).at[here, rows.action].add(jnp.where(rows.valid, rows.reward, 0))
        allowed = jnp.asarray(state.allowed)
        if now.allowed is not None:
            allowed = allowed.at[jnp.where(rows.valid, here, end)].set(now.allowed, mode="drop")

        shapes, visits = counts + self.prior_visits / (end + 1), counts.sum(2) + 1
        mean, keys = (self.reward_mean + rewards) / visits, jax.random.split(key)
        drawn = mean + self.reward_std / jnp.sqrt(visits) * jax.random.normal(keys[0], mean.shape)
        worlds = {
            "believed": (shapes / shapes.sum(2, keepdims=True), mean),
            "drawn": (dirichlet(keys[1], shapes), drawn),
        }
        before = policy.network.named()
        tables = {name: self.planned(*world, allowed, before[name]) for name, world in worlds.items()}
        policy = replace(policy, network=Packed.from_named(policy.network.packing, tables))
        losses = {
            "tried": (visits > 1).mean(),
            "q": tables["believed"][here, rows.action] @ rows.valid / jnp.maximum(rows.valid.sum(), 1),
        }
        return State(policy, counts, rewards, allowed), losses, None

    def planned(self, chances: Array, rewards: Table, allowed: Bool[Array, "state action"], guess: Table) -> Table:
        """By value iteration."""

        def sweep(loop: tuple[Table, Array, Array]) -> tuple[Table, Array, Array]:
            values = rewards + self.gamma * (chances[..., :-1] @ jnp.where(allowed, loop[0], -jnp.inf).max(1))
            return values, jnp.abs(values - loop[0]).max(), loop[2] + 1

        start = jnp.asarray(guess), jnp.float32(jnp.inf), jnp.int32(0)
        return jax.lax.while_loop(lambda loop: (loop[1] > self.tolerance) & (loop[2] < MOST_SWEEPS), sweep, start)[0]
