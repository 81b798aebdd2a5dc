"""Lengthens a corridor on live workers each time the policy has mastered it."""

import gymnasium
import numpy as np

from paceline import PPO, Trainer


class Corridor(gymnasium.Env):
    """Pays 1 at the far end, and a step back ends the episode. A random walk would never cross a long one."""

    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)
    next_length = 2

    def set_length(self, length):
        self.next_length = length  # Episodes in progress keep theirs.

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.length = 0, self.next_length
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.place += int(action)
        arrived = self.place == self.length
        return np.array([self.place / self.length], np.float32), float(arrived), arrived or action == 0, False, {}


def main():
    length = 2
    with Trainer(PPO(), Corridor, workers=2, loggers=[]) as trainer:
        for report in trainer.iterate(200_000):
            if (report.collected.return_mean or 0) > 0.8:
                print(f"length {length} mastered at step {report.steps}")
                if length == 32:
                    break
                length *= 2
                trainer.call_envs("set_length", length)


if __name__ == "__main__":
    main()
