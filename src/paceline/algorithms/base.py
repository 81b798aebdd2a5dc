"""The interface that every algorithm has, and the few functions that they share."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from paceline.data.layout import Tree
from paceline.data.spaces import Spaces
from paceline.data.trajectory import Trajectory
from paceline.maths import Schedule, n_step_return
from paceline.policy.policy import Policy

State = Any
Losses = dict[str, Any]
Update = tuple[State, Losses, Float[Array, " batch"] | None]


@dataclass(frozen=True)
class Replayed:
    """How rows are kept and drawn for the stream "replayed"."""

    batch: int
    capacity: int
    warmup: int  # Steps of uniformly random actions before the first update.
    updates_per_step: float
    length: int = 1  # Consecutive rows in each draw.
    prioritized: bool = False
    alpha: float = 0.6
    beta: float | Schedule = 0.4


@dataclass(frozen=True)
class Needs:
    """What the loop must give `update`.

    With no `replayed`, it is called once a round on the stream "fresh". With it, once for each draw.
    """

    rollout: int  # Steps of each copy in a round.
    replayed: Replayed | None = None
    scale_rewards: float | None = None  # If set, the discount of the return by whose deviation rewards are divided.


@runtime_checkable
class Algorithm(Protocol):
    """Frozen settings and pure functions. An algorithm never sees an environment, a buffer, a logger or a loop.

    `STARTING_VALUES` may name settings that only `init` reads. Resume then refuses to change them.
    """

    @property
    def needs(self) -> Needs: ...

    def init(self, spaces: Spaces, key: PRNGKeyArray) -> State:
        """The first state: a pytree of arrays. Raises `PacelineError` for spaces that the algorithm cannot use."""
        ...

    def policy(self, state: State) -> Policy: ...

    def update(self, state: State, trajectories: Mapping[str, Trajectory], steps: Array, key: PRNGKeyArray) -> Update:
        """The next state, figures to report, and for prioritised replay each lane's error.

        An update that takes other than one gradient step says how many under "gradient_steps".
        """
        ...


class Transitions(NamedTuple):
    """Replayed runs folded into n-step transitions. A target is `reward + discount * value(next_observation)`."""

    observation: Tree
    action: Tree
    reward: Float[Array, " batch"]
    discount: Float[Array, " batch"]
    next_observation: Tree
    weight: Any


def transitions(replayed: Trajectory, gamma: float) -> Transitions:
    reward, discount, last = n_step_return(replayed, gamma)
    observation, action = jax.tree.map(lambda column: column[0], (replayed.observation, replayed.action))
    final = jax.tree.map(
        lambda column: column[0] if len(column) == 1 else column[last, jnp.arange(len(last))], replayed.next_observation
    )
    return Transitions(observation, action, reward, discount, final, 1 if replayed.weight is None else replayed.weight)


def flatten(tree: Tree) -> Tree:
    """`[time, lane, ...]` arrays as `[row, ...]`."""
    return jax.tree.map(lambda column: column.reshape(-1, *column.shape[2:]), tree)
