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
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Tuple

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


class Screen(gymnasium.Env):
    """A bright square in the left or right half of a dark image. Naming the half pays 1."""

    action_space = Discrete(2)

    def __init__(self, shape=(36, 36), rows_axis=0):
        self.observation_space, self.rows_axis = Box(0, 255, shape, np.uint8), rows_axis

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self._draw(), {}

    def step(self, action):
        self.t, reward = self.t + 1, float(action == self.side)
        return self._draw(), reward, self.t == 4, False, {}

    def _draw(self):
        image = np.zeros(self.observation_space.shape, np.uint8)
        view = np.moveaxis(image, (self.rows_axis, self.rows_axis + 1), (0, 1))
        self.side, row = self.np_random.integers(2), self.np_random.integers(len(view) - 8)
        view[row : row + 8, 4 + self.side * view.shape[1] // 2 :][:, :8] = 255
        return image


class Recall(gymnasium.Env):
    """Shows a cue, and five steps later pays 1 for naming it."""

    observation_space, action_space = Box(-1, 1, (2,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.cue = 0, self.np_random.integers(2)
        return np.array([2 * self.cue - 1, 0], np.float32), {}

    def step(self, action):
        self.t += 1
        return np.array([0, self.t == 5], np.float32), float(self.t == 6 and action == self.cue), self.t == 6, False, {}


class Masked(Sampled):
    """Draws a mask at each step, shows it in the observation or in `info`, and insists that it is obeyed."""

    def __init__(self, observation_space, action_space, where):
        super().__init__(observation_space, action_space)
        self.inner, self.where, self.counts = observation_space, where, choice_counts(action_space)
        if where == "observation":
            self.observation_space = Dict(action_mask=MultiBinary(sum(self.counts)), seen=observation_space)

    def reset(self, *, seed=None, options=None):
        return self._show(*super().reset(seed=seed))

    def step(self, action):
        for mask, choice in zip(self.masks, choices_in(self.action_space, action), strict=True):
            assert mask[choice], (mask, action)
        observation, *rest, info = super().step(action)
        observation, info = self._show(observation, info)
        return observation, *rest, info

    def _observe(self):
        self.inner.seed(int(self.np_random.integers(2**31)))
        return self.inner.sample()

    def _show(self, observation, info):
        draw = self.np_random
        self.masks = [(draw.random(n) < 0.4) | (np.arange(n) == draw.integers(n)) for n in self.counts]
        mask = {"action_mask": np.concatenate(self.masks).astype(np.int8)}
        return (mask | {"seen": observation}, info) if self.where == "observation" else (observation, mask)


def choice_counts(space):
    if isinstance(space, Dict | Tuple):
        parts = [space[key] for key in sorted(space.spaces)] if isinstance(space, Dict) else space
        return [count for part in parts for count in choice_counts(part)]
    if isinstance(space, MultiBinary):
        return [2] * int(np.prod(space.shape))
    return [] if isinstance(space, Box) else np.ravel(space.n if isinstance(space, Discrete) else space.nvec).tolist()


def choices_in(space, action):
    if isinstance(space, Dict | Tuple):
        keys = sorted(space.spaces) if isinstance(space, Dict) else range(len(space))
        return [choice for key in keys for choice in choices_in(space[key], action[key])]
    return [] if isinstance(space, Box) else np.ravel(action - getattr(space, "start", 0)).tolist()


def play(agent, env, seed):
    """One greedy episode, as a user would run it. Gives the actions and the return."""
    agent.reset_episode()
    (observation, info), reward, actions, total = env.reset(seed=seed), None, [], 0.0
    while True:
        actions.append(agent.act(observation, action_mask=info.get("action_mask"), reward=reward))
        observation, reward, terminated, truncated, info = env.step(actions[-1])
        total += reward
        if terminated or truncated:
            return actions, total


def learned(trainer):
    learning = trainer._progress.learning
    return jax.tree.unflatten(learning.structure, learning.leaves)
