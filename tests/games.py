"""Tiny games whose right answers can be worked out by hand."""

import random

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete
from pettingzoo import AECEnv, ParallelEnv
from toys import LINE

from paceline import Callback


def at(value):
    return np.array([value], np.float32)


class Turns(AECEnv):
    """`moves` lists who moves and what that pays. An agent sees its number times 100, plus the moves so far."""

    def __init__(self, moves=(("a", {}), ("b", {"a": 2}), ("a", {"a": 1, "b": -1})), truncates=False):
        self.possible_agents, self.moves, self.truncates = ["a", "b"], moves, truncates

    def observation_space(self, agent):
        return LINE

    def action_space(self, agent):
        return Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.t, self.agent_selection = ["a", "b"], 0, self.moves[0][0]
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations = (
            dict.fromkeys(self.agents, 0) for _ in range(4)
        )
        self.infos = {agent: {"t": 0} for agent in self.agents}

    def observe(self, agent):
        return at(100 * (1 + self.possible_agents.index(agent)) + self.t)

    def step(self, action):
        if self.terminations[self.agent_selection] or self.truncations[self.agent_selection]:
            self._was_dead_step(action)
            return
        self._cumulative_rewards[self.agent_selection] = 0
        self.rewards, self.t = dict.fromkeys(self.agents, 0) | self.moves[self.t][1], self.t + 1
        self.infos = {agent: {"t": self.t} for agent in self.agents}
        if self.t == len(self.moves):
            (self.truncations if self.truncates else self.terminations).update(dict.fromkeys(self.agents, True))
        else:
            self.agent_selection = self.moves[self.t][0]
        self._accumulate_rewards()


class Shifts(ParallelEnv):
    """Each agent acts from the first step of its shift until before the last, for `pay` a step, and sees the step."""

    def __init__(self, shifts=None, pay=None, truncates=(), spaces=None):
        self.shifts, self.pay, self.truncates = shifts or {"a": (0, 2), "b": (0, 5)}, pay or {}, truncates
        self.possible_agents, self.spaces, self.sent = list(self.shifts), spaces or {}, []

    def observation_space(self, agent):
        return LINE

    def action_space(self, agent):
        return self.spaces.get(agent, Discrete(2))

    def reset(self, seed=None, options=None):
        self.t, self.agents = 0, self._on_shift(0)
        return {agent: at(0) for agent in self.agents}, {agent: {"t": 0} for agent in self.agents}

    def step(self, actions):
        assert sorted(actions) == sorted(self.agents)
        self.sent.append(sorted(actions))
        self.t += 1
        self.agents = self._on_shift(self.t)
        seen = list(dict.fromkeys([*actions, *self.agents]))
        return (
            {agent: at(self.t) for agent in seen},
            {agent: self.pay.get(agent, 1) * (agent in actions) for agent in seen},
            {agent: agent not in self.agents and agent not in self.truncates for agent in seen},
            {agent: agent not in self.agents and agent in self.truncates for agent in seen},
            {agent: {"t": self.t} for agent in seen},
        )

    def set_pay(self, pay):
        self.pay = pay

    def _on_shift(self, t):
        return [agent for agent, (start, end) in self.shifts.items() if start <= t < end]


class Listed:
    """In the dict convention, it gives what `script` lists: the reset's observations, and then each step's results."""

    def __init__(self, script, agents=("a", "b")):
        self.script, self.possible_agents = script, list(agents)
        self.observation_space, self.action_space = LINE, Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return {agent: at(value) for agent, value in self.script[0].items()}, {}

    def step(self, actions):
        self.t += 1
        observations, rewards, terminated, truncated = self.script[self.t]
        seen = {agent: at(value) for agent, value in observations.items()}
        return seen, rewards, {"__all__": False} | terminated, truncated, {}


class Brawl:
    """All at random: who acts, who leaves and comes back, masks, and the end. It refuses a wrong or forbidden move.

    With `together`, all who are in the game act at every step.
    """

    def __init__(self, masks="info", together=False, agents=("a", "b", "c")):
        self.possible_agents, self.masks, self.together = list(agents), masks, together
        seen = Box(-9, 9, (2,))
        seen = Dict(seen=seen, action_mask=Box(0, 1, (3,), np.int8)) if masks == "observation" else seen
        self.observation_spaces = dict.fromkeys(agents, seen)
        self.action_spaces = dict.fromkeys(agents, Discrete(3))

    def reset(self, *, seed=None, options=None):
        self.rng, self.playing, self.allowed = np.random.default_rng(seed), set(), {}
        return self._show(self.possible_agents[:2])

    def step(self, actions):
        assert actions.keys() == self.due and all(self.allowed[agent][action] for agent, action in actions.items())
        draw, agents = self.rng.random, self.possible_agents
        rewards = {
            agent: float(actions.get(agent, 0) + self.rng.integers(3)) for agent in agents if agent in self.playing
        }
        terminated = {agent: draw() < 0.08 for agent in agents if agent in self.playing}
        truncated = {agent: draw() < 0.04 for agent in agents if agent in self.playing}
        left = [agent for agent in terminated if terminated[agent] or truncated[agent]]
        chances = {agent: (1 if self.together else 0.6) if agent in self.playing else 0.3 for agent in agents}
        observations, infos = self._show([agent for agent in agents if agent in left or draw() < chances[agent]])
        self.playing -= set(left)
        self.due -= set(left)
        return (
            observations,
            rewards,
            terminated | {"__all__": draw() < 0.05},
            truncated | {"__all__": draw() < 0.04},
            infos,
        )

    def _show(self, agents):
        self.due, observations, infos = set(agents), {}, {}
        self.playing |= self.due
        for agent in agents:
            mask = (self.rng.random(3) < 0.5) | (np.arange(3) == self.rng.integers(3)) | (self.masks is None)
            self.allowed[agent], seen = mask.astype(np.int8), self.rng.uniform(-1, 1, 2).astype(np.float32)
            masked = {"action_mask": self.allowed[agent]}
            observations[agent] = masked | {"seen": seen} if self.masks == "observation" else seen
            infos[agent] = (masked if self.masks == "info" else {}) | {"luck": self.rng.random()}
        return observations, infos


class Race(Turns):
    """Each in turn adds 1 or 2 to a total, and whoever reaches `goal` wins."""

    def __init__(self, goal=4):
        self.possible_agents, self.goal = ["a", "b"], goal

    def observation_space(self, agent):
        return Discrete(self.goal + 2)

    def reset(self, seed=None, options=None):
        self.moves = [("a", {})]
        super().reset()

    def observe(self, agent):
        return self.t

    def step(self, action):
        mover, other = sorted("ab", key=lambda agent: agent != self.agent_selection)
        if self.terminations[mover]:
            self._was_dead_step(action)
            return
        self.t, self.agent_selection = self.t + 1 + action, other
        won = self.t >= self.goal
        self.rewards, self.terminations = {mover: int(won), other: -int(won)}, dict.fromkeys("ab", won)
        self._accumulate_rewards()


class Always:
    def __init__(self, action=0):
        self.action = action

    def act(self, observation):
        return self.action


class Wanderer:
    """It has a generator and a count of its own, and obeys masks."""

    def __init__(self):
        self.rng, self.other = np.random.default_rng(0), random.Random(0)

    def reset_episode(self):
        self.moves = 0

    def act(self, observation, action_mask=None):
        self.moves += 1
        allowed = np.flatnonzero(observation["action_mask"] if action_mask is None else action_mask)
        return allowed[(self.moves + self.rng.integers(3) + self.other.randrange(3)) % len(allowed)]


class Keeper(Callback):
    def __init__(self):
        self.batches, self.episodes = [], []

    def on_sample_end(self, batch):
        self.batches.append(batch)

    def on_episode_end(self, episode):
        self.episodes.append(episode)
