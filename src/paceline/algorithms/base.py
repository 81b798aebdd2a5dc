"""The interface that every algorithm has."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, runtime_checkable

from jaxtyping import Array, Float, PRNGKeyArray

from paceline.data.spaces import Spaces
from paceline.data.trajectory import Trajectory
from paceline.data.view import Senses
from paceline.maths import Schedule
from paceline.networks.torso import flatten as flatten
from paceline.policy.exploration import Exploration
from paceline.policy.policy import Policy
from paceline.settings import Call, setting

State = Any
Losses = dict[str, Any]
Update = tuple[State, Losses, Float[Array, " batch"] | None]


@dataclass(frozen=True)
class HER(Call):
    """Hindsight replay, for an environment with goals."""

    DESCRIPTION = "HER(...)"

    share: float = setting(0.8, "of the draws that get another goal", at_least=0, at_most=1)
    strategy: Literal["future", "final", "episode"] = setting("future", "which of the episode's outcomes that is")


class RewardPart(Protocol):
    """Changes the rewards that are learned from. Its state has `figures` to report."""

    def init(self, spaces: Spaces, key: PRNGKeyArray) -> State: ...

    def update(
        self, state: State, fresh: Trajectory, shown: Any, steps: Array, key: PRNGKeyArray
    ) -> tuple[State, Array]:
        """Learns from a round's rows and any demonstrations, and gives those rows' rewards."""
        ...

    def rewards(self, state: State, rows: Trajectory, steps: Array) -> Array:
        """For a draw from replay, which keeps the environment's own."""
        ...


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
    burn_in: int = 0  # With memory, the rows before each draw that only bring the carry up to date.
    bootstraps: bool = True  # Whether it reads next observations, and so cannot use a logged row that lacks one.
    hindsight: HER | None = None
    pretraining: int = 0  # Further updates in the first round.


@dataclass(frozen=True)
class Needs:
    """What the loop must give `update`.

    With no `replayed`, it is called once a round on the stream "fresh". With it, once for each draw.
    """

    rollout: int  # Steps of each copy in a round.
    replayed: Replayed | None = None
    scale_rewards: float | None = None  # If set, the discount of the return by whose deviation rewards are divided.
    senses: Senses = field(default_factory=Senses)
    state: bool = False  # Rows have a game's global state.
    joint: bool = False  # A lane is a copy of a game, and a row is a step of all of the policy's agents there.
    logged: bool = False  # It is for logs, and needs those or a policy to start from.
    # If set, a cluster's samplers run ahead of learning, by at most this many rounds, and any replay is in shards.
    max_lag: int | None = None
    ladder: float = 0.0  # Copy i of n explores with the policy's epsilon to the power of 1 + ladder * i / (n - 1).
    exploration: Exploration | None = None
    rewards: tuple[RewardPart, ...] = ()
    demonstrations: Replayed | None = None  # How the stream "demonstrations" is drawn from the run's data.


@runtime_checkable
class Algorithm(Protocol):
    """Frozen settings and pure functions. An algorithm never sees an environment, a buffer, a logger or a loop.

    `STARTING_VALUES` may name settings that only `init` reads. Resume then refuses to change them. With replay,
    an optional `observe(state, fresh) -> state` is shown each round's new rows, and an optional
    `priorities(policy, fresh) -> [time, lane]` gives their first errors, which is done where they were collected.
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
