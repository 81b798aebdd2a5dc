"""The two-step game of the QMIX paper (Rashid et al., 2018, section 5), where QMIX gets 8 and VDN only 7."""

import numpy as np
from gymnasium.spaces import Discrete
from pettingzoo import ParallelEnv

from paceline import QMIX, VDN, Trainer, evaluate

PAYOFFS = {1: [[7, 7], [7, 7]], 2: [[0, 1], [1, 8]]}


class TwoStep(ParallelEnv):
    """The first agent's first move picks the table that pays for the second step. They split what it pays."""

    possible_agents = ("first", "second")
    state_space = Discrete(3)

    def observation_space(self, agent):
        return Discrete(3)

    def action_space(self, agent):
        return Discrete(2)

    def state(self):
        return np.int64(self.table)

    def reset(self, seed=None, options=None):
        self.agents, self.table = list(self.possible_agents), 0
        return self._each(0), self._each({})

    def step(self, actions):
        if over := self.table > 0:
            paid, self.agents = PAYOFFS[self.table][actions["first"]][actions["second"]], []
        else:
            paid, self.table = 0, 1 + actions["first"]
        return self._each(self.table), self._each(paid / 2), self._each(over), self._each(False), self._each({})

    def _each(self, value):
        return dict.fromkeys(self.possible_agents, value)


def train(algorithm, seed=0, steps=10_000):
    """As in the paper, every move in training is random, so only what the values can represent matters."""
    with Trainer(algorithm(epsilon=1.0, n_step=1), TwoStep, envs=4, seed=seed, loggers=[]) as trainer:
        trainer.train(steps)
    return evaluate(trainer.agent, TwoStep, 1).return_mean


if __name__ == "__main__":
    for algorithm in (VDN, QMIX):
        print(f"{algorithm.__name__} gets {train(algorithm):g}.")
