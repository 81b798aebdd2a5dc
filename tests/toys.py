"""Tiny environments, agents and algorithms whose right answers can be worked out by hand."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import equinox as eqx
import gymnasium
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete

from paceline import DQN, PPO, SAC, Callback, Needs, Policy, Trajectory
from paceline.maths import Greedy

LINE = Box(-np.inf, np.inf, (1,), np.float32)
UNIT = Box(-1, 1, (1,), np.float32)

SMALL = {
    "ppo": PPO(hidden=(8,), rollout=16, minibatch=16, epochs=2),
    "dqn": DQN(hidden=(8,), rollout=16, batch=8, warmup=40, capacity=150, prioritized=True, target_sync_updates=7),
    "sac": SAC(hidden=(8,), rollout=16, batch=8, warmup=40, capacity=150, updates_per_step=0.3),
}
TASKS = {"ppo": "CartPole-v1", "dqn": "CartPole-v1", "sac": "Pendulum-v1"}


class Counter(gymnasium.Env):
    """Its observation counts 0, 1, 2, ..., and it ends after paying each of `rewards`."""

    def __init__(self, rewards=(1, 1, 1), truncates=False, action_space=None):
        self.rewards, self.truncates = rewards, truncates
        self.observation_space, self.action_space = LINE, action_space or Discrete(2)
        self.actions = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return np.array([0], np.float32), {"t": 0}

    def step(self, action):
        self.actions.append(action)
        self.t += 1
        ended = self.t == len(self.rewards)
        flags = ended and not self.truncates, ended and self.truncates
        return np.array([self.t], np.float32), self.rewards[self.t - 1], *flags, {"t": self.t}

    def pay(self, rewards):
        self.rewards = rewards
        return len(rewards)


def counters(*lengths):
    """Makes counters of these lengths in turn."""
    made = []

    def make():
        made.append(Counter([1] * lengths[len(made) % len(lengths)]))
        return made[-1]

    make.made = made
    return make


class Sampled(gymnasium.Env):
    """Random observations from any space. It insists that actions belong to theirs."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space
        self.actions = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.actions.append(action)
        return self._observe(), self.np_random.normal(), self.np_random.random() < 0.15, False, {}

    def _observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()


class Slow(Counter):
    def step(self, action):
        Path("stepping").touch()
        time.sleep(float(os.environ.get("STEP_SECONDS", 0)))
        return super().step(action)


class Constant:
    def __init__(self, action=0):
        self.action = action

    def act(self, observation):
        return self.action


class Clock(eqx.Module):
    """A network whose action is the number of steps since its carry was cleared."""

    unused: np.ndarray

    def initial_carry(self):
        return jnp.zeros((), jnp.float32)

    def __call__(self, features, carry):
        return Greedy(-jnp.abs(jnp.arange(8) - carry[:, None])), carry + 1


@dataclass(frozen=True)
class Clocked:
    """A user's algorithm that learns nothing, and reports the mean reward that it was given."""

    rollout: int = 4

    @property
    def needs(self):
        return Needs(self.rollout)

    def init(self, spaces, key):
        return Policy.of(spaces, Clock(np.zeros(1, np.float32)))

    def policy(self, state):
        return state

    def update(self, state, trajectories, steps, key):
        fresh = trajectories["fresh"]
        return (
            state,
            {"reward": (fresh.reward * fresh.valid).sum() / fresh.valid.sum(), "rows": fresh.valid.sum()},
            None,
        )


class Keep(Callback):
    """Keeps all that it is shown."""

    def __init__(self):
        self.ended, self.batches, self.reports, self.evaluations = [], [], [], []

    def on_episode_end(self, episode):
        self.ended.append(episode)

    def on_sample_end(self, batch):
        self.batches.append(batch)

    def on_train_result(self, report):
        self.reports.append(report)

    def on_evaluate_end(self, report):
        self.evaluations.append(report)


def column(values, dtype=np.float32):
    """One lane."""
    return jnp.asarray(np.array(values, dtype)[:, None])


def lane(rewards, *, observations=None, terminated=(), truncated=(), first=(0,), actions=None):
    """A one-lane trajectory. The flags are given as row numbers."""
    rows = np.arange(len(rewards))
    seen = np.array(rows if observations is None else observations, np.float32)[:, None]
    flags = (column(np.isin(rows, each), bool) for each in (first, terminated, truncated, rows))
    actions = column(0 * rows, np.int32) if actions is None else actions
    return Trajectory(column(seen), actions, column(rewards), column(seen + 1), *flags)


def same_weights(a, b):
    a, b = a.weights(), b.weights()
    return a.keys() == b.keys() and all(a[name].tobytes() == b[name].tobytes() for name in a)


def metrics(out):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    rows = [json.loads(line, parse_constant=refuse) for line in Path(out, "metrics.jsonl").read_text().splitlines()]
    return [{name: value for name, value in row.items() if name != "seconds"} for row in rows]


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def python(*arguments, **variables):
    """Starts Python, able to import these toys."""
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent)} | variables
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, *arguments], env=environment, text=True, **pipes)
