"""Trains each kind of memory on tasks that need it, and prints what seeds 0 to 2 reach.

A score is the mean return of greedy episodes that training never saw.
"""

import argparse

import gymnasium
import numpy as np

from paceline import DQN, PPO, Evaluation, Trainer, evaluate


def without_velocities():
    env, space = gymnasium.make("CartPole-v1"), gymnasium.spaces.Box(-np.inf, np.inf, (2,))
    return gymnasium.wrappers.TransformObservation(env, lambda observation: observation[::2], space)


class Recall(gymnasium.Env):
    """Shows one of two cues, and five steps later pays 1 for naming it. Guessing scores 0.5."""

    observation_space, action_space = gymnasium.spaces.Box(-1, 1, (2,)), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.cue = 0, self.np_random.integers(2)
        return np.array([2 * self.cue - 1, 0], np.float32), {}

    def step(self, action):
        self.t += 1
        return np.array([0, self.t == 5], np.float32), float(self.t == 6 and action == self.cue), self.t == 6, False, {}


# The algorithm with its defaults, the environment, the goal, the steps allowed, and the episodes in a score.
TASKS = {
    "ppo-hidden": (PPO, without_velocities, 350, 300_000, 20),
    "ppo-recall": (PPO, Recall, 1, 30_000, 200),
    "dqn-recall": (DQN, Recall, 1, 10_000, 200),
}


def run(task, memory, seed):
    """Stops at the first evaluation that reaches the goal."""
    algorithm, env, goal, steps, episodes = TASKS[task]
    evaluation = Evaluation(every=steps // 30, episodes=episodes)
    trainer = Trainer(algorithm(memory=memory), env, envs=8, seed=seed, evaluation=evaluation, loggers=[])
    taken = trainer.train(steps, stop_at=goal).steps
    return f"{evaluate(trainer.agent, env, episodes, envs=10, seed=1000).return_mean:.3g} at {taken / 1000:.0f}k"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS))
    kinds = (None, "gru", "lstm", "attention")
    print(f"| task | {' | '.join(map(str, kinds))} |\n{'|---' * 5}|")
    for task in parser.parse_args().tasks:
        cells = ("; ".join(run(task, memory, seed) for seed in range(3)) for memory in kinds)
        print(f"| {task} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
