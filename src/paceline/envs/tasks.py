"""Two small tasks in which random play never sees a reward. Importing this registers them."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Dict, Discrete, MultiBinary


class BitFlip(gymnasium.Env):
    """Flip one bit a step to match a goal, within as many steps as there are bits (Andrychowicz et al., 2017).

    Reaching it pays 1, so the mean return is the rate of success.
    """

    def __init__(self, bits: int = 15) -> None:
        self.observation_space = Dict(achieved_goal=MultiBinary(bits), desired_goal=MultiBinary(bits))
        self.action_space, self._bits = Discrete(bits), bits

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self._state = self._goal = np.zeros(self._bits, np.int8)
        while (self._state == self._goal).all():
            self._state, self._goal = self.np_random.integers(2, size=(2, self._bits), dtype=np.int8)
        self._steps = 0
        return self._observation(), {}

    def step(self, action: Any) -> Any:
        self._state[action] ^= 1
        self._steps += 1
        reached = bool(self.compute_terminated(self._state, self._goal, None))
        return self._observation(), float(reached), reached, self._steps >= self._bits and not reached, {}

    def compute_terminated(self, achieved_goal: Any, desired_goal: Any, info: Any) -> Any:
        return (achieved_goal == desired_goal).all(-1)

    compute_reward = compute_terminated

    def _observation(self) -> dict[str, np.ndarray]:
        return {"achieved_goal": self._state.copy(), "desired_goal": self._goal.copy()}


class Chain(gymnasium.Env):
    """In each state one action leads on, and the other back to the start. The end pays 1, if reached in time."""

    def __init__(self, length: int = 20) -> None:
        self.observation_space, self.action_space = Discrete(length + 1), Discrete(2)
        self._onward = np.random.default_rng(0).integers(2, size=length)  # So that no one action is always right.

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self._state = self._steps = 0
        return 0, {}

    def step(self, action: Any) -> Any:
        self._state, self._steps = self._state + 1 if action == self._onward[self._state] else 0, self._steps + 1
        reached = self._state == len(self._onward)
        return self._state, float(reached), reached, self._steps >= 2 * len(self._onward) and not reached, {}


gymnasium.register("paceline/BitFlip-v0", f"{__name__}:BitFlip")
gymnasium.register("paceline/Chain-v0", f"{__name__}:Chain")
