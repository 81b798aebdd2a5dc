"""Logs CartPole's pole angle with one callback that works in both batch modes.

python examples/custom_metrics.py [truncate_episodes | complete_episodes]
"""

import sys

import numpy as np

from paceline import PPO, Callback, Evaluation, Trainer


class PoleAngle(Callback):
    def on_episode_step(self, episode):
        # Several values in one episode are averaged.
        episode.log("pole_angle", abs(episode.observations[-1][2]))

    def on_episode_end(self, episode):
        # The whole episode is here, even if it spanned several batches.
        episode.log("widest_pole_angle", np.abs(episode.observations[:, 2]).max())


def main(batch_mode="truncate_episodes"):
    evaluation = Evaluation(every=4_000, episodes=5)
    with Trainer(
        PPO(), "CartPole-v1", batch_mode=batch_mode, evaluation=evaluation, callbacks=[PoleAngle()]
    ) as trainer:
        for report in trainer.iterate(8_000):
            for name, stats in (("training", report.collected), ("evaluation", report.evaluation)):
                if stats and stats.episodes:
                    angle = stats.metrics["pole_angle"]
                    print(f"{report.steps:6} {name:10} mean {angle.mean:.3f} min {angle.min:.3f} max {angle.max:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
