"""A two-level hierarchy as a game: a manager names a corner, and a walker takes several steps to get there."""

import numpy as np
from gymnasium.spaces import Box, Discrete

from paceline import DQN, PPO, Evaluation, Trainer

CORNERS = np.array([[-2, -2], [-2, 2], [2, -2], [2, 2]])
MOVES = np.array([[1, 0], [-1, 0], [0, 1], [0, -1]])
ERRANDS, STEPS_AN_ERRAND = 4, 10


class Errands:
    """Only the manager sees which corner has the coin. Only an agent that is given an observation acts.

    Each errand is an episode of the walker's own, which pays for getting nearer to the corner that it was sent to.
    """

    def __init__(self):
        self.observation_spaces = {"manager": Discrete(4), "walker": Box(-4, 4, (2,))}
        self.action_spaces = {"manager": Discrete(4), "walker": Discrete(4)}

    def reset(self, *, seed=None, options=None):
        self.rng, self.place, self.errands = np.random.default_rng(seed), np.zeros(2), 0
        self.coin = self.rng.integers(4)
        return {"manager": self.coin}, {}

    def step(self, actions):
        if "manager" in actions:
            self.goal, self.steps = CORNERS[actions["manager"]], 0
            return {"walker": self.goal - self.place}, {}, {"__all__": False}, {}, {}

        before, self.steps = np.abs(self.goal - self.place).sum(), self.steps + 1
        self.place = np.clip(self.place + MOVES[actions["walker"]], -2, 2)
        distance = np.abs(self.goal - self.place).sum()
        observations, rewards = {"walker": self.goal - self.place}, {"walker": 0.1 * (before - distance)}
        arrived, late = distance == 0, self.steps == STEPS_AN_ERRAND
        if arrived or late:
            rewards["manager"] = float((self.place == CORNERS[self.coin]).all())
            self.coin = (self.coin + self.rng.integers(1, 4)) % 4
            self.errands, observations["manager"] = self.errands + 1, self.coin
        return observations, rewards, {"walker": arrived}, {"walker": late, "__all__": self.errands == ERRANDS}, {}


def coins(returns):
    """The manager's column: the walker's reward is only a means."""
    return returns[:, 0]


def train(**options):
    policies, evaluation = {"manager": DQN(gamma=0.5), "walker": PPO(gamma=0.9)}, Evaluation(every=2_000, episodes=20)
    with Trainer(policies, Errands, reward_metric=coins, evaluation=evaluation, **options) as trainer:
        return trainer.train(60_000, stop_at=ERRANDS)


if __name__ == "__main__":
    report = train()
    print(f"After {report.steps:,} steps, the two fetch {report.evaluation.return_mean:g} of {ERRANDS} coins.")
