"""Tasks whose exact values are known, to see how often the intervals of `estimate` hold the truth."""

from typing import NamedTuple

import numpy as np
from gymnasium.spaces import Discrete

from paceline import Dataset, Episode, estimate

GAMMA = 0.9


class Task(NamedTuple):
    """By state and action: the chance of a reward of 1, of each next state, and of the action under each policy."""

    pays: np.ndarray
    moves: np.ndarray  # The last state ends the episode.
    logger: np.ndarray
    target: np.ndarray
    horizon: int
    episodes: int

    def truth(self):
        values = np.zeros(len(self.pays))
        for _ in range(self.horizon):
            values = (self.target * (self.pays + GAMMA * self.moves @ np.append(values, 0))).sum(1)
        return values[0]

    def logs(self, seed):
        def draw(chances):
            return (rng.random((len(chances), 1)) > chances.cumsum(1)[:, :-1]).sum(1)

        rng, end, steps = np.random.default_rng(seed), len(self.pays), []
        states = [np.zeros(self.episodes, int)]
        for _ in range(self.horizon):
            state = states[-1] % end
            action = draw(self.logger[state])
            steps.append(
                (action, rng.random(len(state)) < self.pays[state, action], np.log(self.logger[state, action]))
            )
            states.append(np.where(states[-1] == end, end, draw(self.moves[state, action])))
        episodes = []
        for seen, actions, rewards, log_probs in zip(
            np.transpose(states), *(np.transpose(x) for x in zip(*steps, strict=True)), strict=True
        ):
            n = (seen[:-1] != end).sum()
            episodes.append(
                Episode(seen[: n + 1], actions[:n], rewards[:n], log_probs=log_probs[:n], terminated=seen[n] == end)
            )
        return Dataset(episodes, Discrete(end + 1), Discrete(self.pays.shape[1]))

    def estimates(self, seed, estimators=None):
        return estimate(lambda states: self.target[states], self.logs(seed), gamma=GAMMA, estimators=estimators)


def random_task(seed, states, actions, horizon, episodes, sharpness):
    """The logger is near even, and the target leans by `sharpness` to the actions that pay."""
    rng = np.random.default_rng(seed)
    pays, moves = rng.random((states, actions)), rng.dirichlet([1] * states + [0.3], (states, actions))
    leaning = np.exp(sharpness * pays)
    return Task(
        pays, moves, rng.dirichlet([20] * actions, states), leaning / leaning.sum(1, keepdims=True), horizon, episodes
    )


def rare_bandit(episodes):
    """The logger earns 0.5%."""
    pays, even, target = (
        np.array([[0.002, 0.004, 0.006, 0.008]]),
        np.full((1, 4), 0.25),
        np.array([[0.1, 0.1, 0.1, 0.7]]),
    )
    return Task(pays, np.tile([0.0, 1], (1, 4, 1)), even, target, 1, episodes)


TASKS = {
    "3 states, 4 steps": random_task(0, 3, 2, 4, 300, 3),
    "5 states, 8 steps": random_task(1, 5, 3, 8, 1_000, 2),
    "4 states, a sharp target": random_task(2, 4, 2, 6, 1_000, 8),
    "bandit, 500 rows": rare_bandit(500),
    "bandit, 5,000 rows": rare_bandit(5_000),
}


def tally(task, datasets):
    """For each estimator: its reliable results, the share of their intervals that hold the truth, and its RMS error."""
    results, truth = [task.estimates(seed) for seed in range(datasets)], task.truth()
    figures = {}
    for name in list(results[0])[1:]:
        held = [each[name].low <= truth <= each[name].high for each in results if each[name].reliable]
        figures[name] = (
            len(held),
            np.mean(held or np.nan),
            np.sqrt(np.mean([(each[name].value - truth) ** 2 for each in results])),
        )
    return figures


if __name__ == "__main__":
    for title, task in TASKS.items():
        cells = (
            f"{name} {share:.1%} of {count} (error {error:.2g})"
            for name, (count, share, error) in tally(task, 200).items()
        )
        print(f"{title}: {', '.join(cells)}", flush=True)
