"""The workloads, stated once for every library, and the clock that times them. Standard library only."""

import json
import time
from typing import NamedTuple


class Workload(NamedTuple):
    algorithm: str
    env: str
    envs: int
    hidden: tuple
    batch: int
    rollout: int  # Steps of each copy between bouts of learning.
    epochs: int = 0
    normalize: bool = False
    warmup: int = 0
    peers: tuple = ("sbx", "sb3", "tianshou", "rllib")
    workers: int = 0

    @property
    def compiled(self):
        return self.env.startswith("gymnax/")

    @property
    def game(self):
        return self.env.startswith(("mpe/", "classic/"))

    @property
    def atari(self):
        return "NoFrameskip" in self.env

    @property
    def round_steps(self):
        return self.envs * self.rollout


# Off-policy workloads make one update for each step of all copies, whatever their rollout.
WORKLOADS = {
    "ppo-cartpole": Workload("ppo", "CartPole-v1", 16, (64, 64), 256, 128, epochs=4),
    "ppo-cheetah": Workload("ppo", "HalfCheetah-v5", 16, (64, 64), 64, 128, epochs=10, normalize=True),
    "dqn-cartpole": Workload("dqn", "CartPole-v1", 4, (128, 128), 64, 1, warmup=1000),
    "sac-cheetah": Workload("sac", "HalfCheetah-v5", 1, (256, 256), 256, 1, warmup=100),
    "ppo-pong": Workload("ppo", "PongNoFrameskip-v4", 8, (), 256, 128, epochs=4, peers=("sb3",)),
    "ppo-pong-workers": Workload("ppo", "PongNoFrameskip-v4", 8, (), 256, 128, epochs=4, peers=("sb3",), workers=2),
    "ppo-compiled": Workload("ppo", "gymnax/CartPole-v1", 16, (64, 64), 256, 128, epochs=4, peers=("rejax",)),
    "dqn-compiled": Workload("dqn", "gymnax/CartPole-v1", 4, (64, 64), 64, 1, warmup=1000, peers=("rejax",)),
    # All agents share one policy. "random" is the same game under random play, with no learning: the limit.
    "ppo-spread": Workload("ppo", "mpe/simple_spread-v4", 16, (64, 64), 256, 128, epochs=4, peers=("rllib", "random")),
    "ppo-connect-four": Workload(
        "ppo", "classic/connect_four-v3", 16, (64, 64), 256, 128, epochs=4, peers=("rllib", "random")
    ),
}
REPLAY_CAPACITY, EPSILON = 100_000, 0.05


class ScoreTask(NamedTuple):
    algorithm: str
    env: str
    goal: float
    every: int  # Steps between evaluations, which are of 20 greedy episodes and are not timed.


SCORE_TASKS = {
    "ppo-cartpole": ScoreTask("ppo", "CartPole-v1", 475, 2048),
    "sac-pendulum": ScoreTask("sac", "Pendulum-v1", -200, 500),
}


def make_game(name):
    """PettingZoo's own, with its wrappers."""
    import mpe2  # noqa: F401 - It registers its games.
    import pettingzoo

    return pettingzoo.make("parallel" if name.startswith("mpe/") else "aec", name)


def chosen(name, rollout=None):
    return WORKLOADS[name]._replace(rollout=int(rollout)) if rollout else WORKLOADS[name]


class RateClock:
    """Tick it after each round. It starts once warm-up and compilation are over."""

    def __init__(self, workload, seconds):
        self._settled = workload.warmup + max(2 * workload.round_steps, 64)
        self._seconds, self._start = float(seconds), None

    def running(self, steps):
        now = time.perf_counter()
        if self._start is None:
            self._start = (now, steps) if steps >= self._settled else None
        elif now - self._start[0] >= self._seconds:
            print(json.dumps({"result": (steps - self._start[1]) / (now - self._start[0])}), flush=True)
            return False
        return True


def time_to_score(task, launched, train_to, evaluate):
    """`launched` is when the process was started, by the wall clock. A run that never scores takes for ever."""
    untimed = 0.0
    for steps in range(task.every, 51 * task.every, task.every):
        train_to(steps)
        paused = time.time()
        if evaluate() >= task.goal:
            print(json.dumps({"result": paused - float(launched) - untimed}), flush=True)
            return
        untimed += time.time() - paused
    print(json.dumps({"result": float("inf")}), flush=True)
