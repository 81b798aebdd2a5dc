"""A trained policy as users hold it: raw observations in, the environment's actions out."""

import secrets
from os import PathLike
from pathlib import Path
from typing import Any

import jax
import numpy as np

from paceline.data.layout import MisfitError, Tree
from paceline.data.seeds import stream
from paceline.errors import PacelineError
from paceline.policy.acting import PolicyActor
from paceline.policy.policy import Carry, Policy
from paceline.policy.storage import NetworkMaker, read_policy, write_policy


class Agent:
    """A snapshot of a policy: later training does not change it, and neither does acting.

    `about` says where it came from: `env`, `steps` and, for a best policy, `score`.
    """

    def __init__(self, policy: Policy, about: dict[str, Any] | None = None, *, seed: int | None = None) -> None:
        self.policy, self.about = policy, about or {}
        self.observation_space, self.action_space = policy.spaces.observation, policy.spaces.action
        self.path: Path | None = None
        self._start_acting()
        self._actor.seed([stream(secrets.randbits(64) if seed is None else seed, "agent")])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_actor": self._actor.state()}  # Compiled code cannot be copied.

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_acting()
        self._actor.restore(state["_actor"])

    def act(self, observation: Any, explore: bool = False) -> Any:
        """The action for one observation: the most likely one, or with `explore` a sample as in training."""
        spaces, actor = self.policy.spaces, self._actor
        try:
            self._observation[0] = spaces.observations.pack(observation)
        except MisfitError as error:
            raise PacelineError(f"The {error}. Pass one observation, as the environment returns it.") from None
        if explore != actor.explore:
            actor.explore = bool(explore)
            actor.set_policy(self.policy)
        return spaces.actions.unpack(actor.act(self._observation, slice(None))[0][0])

    def reset_episode(self) -> None:
        """Clears what the policy carries from step to step. Call it before each episode."""
        self._actor.reset_episode(0)

    def log_prob(self, observations: Any, actions: Any) -> np.ndarray:
        """How likely each action is when exploring. A policy with memory takes them as one episode from its start."""
        spaces, count = self.policy.spaces, len(actions)
        if len(observations) != count:
            raise PacelineError(f"log_prob needs one observation an action, got {len(observations)} and {count}.")
        rows = np.arange(1 << count.bit_length()) % max(count, 1)  # Padded to a power of two, to compile few shapes.
        observation, action = spaces.observations.stack(observations), spaces.actions.stack(actions)
        if not count:
            return np.zeros(0, np.float32)
        unit = spaces.actions.unit_tree(spaces.actions.to_unit(action[rows]))
        return np.array(_log_probs(self.policy, spaces.observations.tree(observation[rows]), unit))[:count]

    def weights(self) -> dict[str, np.ndarray]:
        """A copy of the network's weights and the normaliser's statistics, by name."""
        return self.policy.weights()

    def save(self, path: str | PathLike[str]) -> None:
        write_policy(Path(path).expanduser(), self.policy, self.about)

    def _start_acting(self) -> None:
        self._actor = PolicyActor(self.policy, 1, explore=False)
        self._observation = self.policy.spaces.observations.zeros(1)


def load(path: str | PathLike[str], *, network: NetworkMaker | None = None, seed: int | None = None) -> Agent:
    """Reads a policy file. `network(spaces)` makes your own network, if it used one; `seed` fixes its exploring."""
    file = Path(path).expanduser()
    agent = Agent(*read_policy(file, network), seed=seed)
    agent.path = file
    return agent


@jax.jit
def _log_probs(policy: Policy, observations: Tree, actions: Tree) -> jax.Array:
    def one(carry: Carry, rows: tuple[Tree, Tree]) -> tuple[Carry, jax.Array]:
        distribution, carry = policy.step(rows[0], carry)
        return carry, policy.log_prob(distribution, rows[1])

    if (carry := policy.initial_carry(1)) is None:
        return one(None, (observations, actions))[1]
    return jax.lax.scan(one, carry, jax.tree.map(lambda column: column[:, None], (observations, actions)))[1][:, 0]
