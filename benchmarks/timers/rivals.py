"""The workload of each algorithm, stated once for every library, and the loop that serves timings of it."""

import json
import sys
import time
from typing import NamedTuple

HIDDEN, BATCH, CAPACITY, WARMUP, EPSILON = (64, 64), 64, 100_000, 256, 0.05
ATOMS = {"c51": 51, "rainbow": 51, "qrdqn": 64, "iqn": 16, "fqf": 16, "tqc": 25}
BINS, CRITICS, MINIBATCH, EPOCHS = 11, 10, 256, 4


class Rival(NamedTuple):
    env: str
    peers: tuple
    envs: int = 4
    rollout: int = 32  # With replay, a round has as many updates.
    replays: bool = True


def _fresh(peers, rollout=128):
    return Rival("CartPole-v1", peers, 8, rollout, replays=False)


RIVALS = {
    "reinforce": _fresh(("tianshou",)),
    "a2c": _fresh(("tianshou", "sb3"), 16),
    "npg": _fresh(("tianshou",)),
    "trpo": _fresh(("tianshou", "sb3")),
    "gail": _fresh(("tianshou",)),
    "icm": _fresh(("tianshou",)),
    "psrl": Rival("FrozenLake-v1", ("tianshou",), 8, 32, replays=False),
    **{name: Rival("CartPole-v1", ("tianshou",)) for name in ("c51", "rainbow", "iqn", "fqf", "discretesac")},
    "qrdqn": Rival("CartPole-v1", ("tianshou", "sb3")),
    "her": Rival("bits", ("tianshou", "sb3")),
    "bdq": Rival("Pendulum-v1", ("tianshou",)),
    "redq": Rival("Pendulum-v1", ("tianshou",)),
    **{name: Rival("Pendulum-v1", ("tianshou", "sb3", "sbx")) for name in ("ddpg", "td3")},
    **{name: Rival("Pendulum-v1", ("sb3", "sbx")) for name in ("tqc", "crossq")},
}


def make_env(name):
    """Bit flipping is stated here, since the peers cannot import paceline. They need a fixed length and three keys."""
    import gymnasium
    import numpy as np
    from gymnasium.spaces import Box, Dict, Discrete

    class Bits(gymnasium.Env):
        observation_space = Dict({key: Box(0, 1, (15,)) for key in ("observation", "achieved_goal", "desired_goal")})
        action_space = Discrete(15)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            (self.bits, self.goal), self.t = self.np_random.integers(2, size=(2, 15)).astype(np.float32), 0
            return self.seen(), {}

        def step(self, action):
            self.bits[action], self.t = 1 - self.bits[action], self.t + 1
            return self.seen(), float(self.compute_reward(self.bits, self.goal)), False, self.t == 15, {}

        def compute_reward(self, achieved_goal, desired_goal, info=None):
            return (achieved_goal == desired_goal).all(-1).astype(np.float32)

        def seen(self):
            return {
                "observation": self.bits.copy(),
                "achieved_goal": self.bits.copy(),
                "desired_goal": self.goal.copy(),
            }

    return Bits() if name == "bits" else gymnasium.make(name)


def serve(build):
    """Each line of input is a name and seconds. `build(name, rival)` gives a function that runs a round."""
    built = {}
    for name, seconds in map(str.split, sys.stdin):
        rival = RIVALS[name]
        if name not in built:
            built = {name: build(name, rival)}
            for _ in range(8):  # Past warm-up and compilation, which SBX repeats for each phase of a delayed actor.
                built[name]()
        rounds, started = 0, time.perf_counter()
        while (passed := time.perf_counter() - started) < float(seconds):
            built[name]()
            rounds += 1
        print(json.dumps({"result": rounds * rival.envs * rival.rollout / passed}), flush=True)
