"""Trains with the presets and prints a table of what they reach.

    python benchmarks/learning.py                           # the four targets, on seeds 0 to 4
    python benchmarks/learning.py ppo:Hopper-v5 --seeds 1   # any preset, for its whole budget

A score is the saved best policy's mean return on 20 greedy episodes that training never saw.
"""

import argparse
import tempfile

from paceline import Evaluation, Trainer, evaluate, load, preset
from paceline.train.presets import find_preset

# The score to reach, and the steps allowed.
TARGETS = {
    "ppo:CartPole-v1": (475, 100_000),
    "dqn:CartPole-v1": (475, 100_000),
    "sac:Pendulum-v1": (-200, 20_000),
    "ppo:Pendulum-v1": (-300, 400_000),
}


def run(task, seed):
    algorithm, env = task.split(":")
    goal, steps = TARGETS.get(task, (None, find_preset(algorithm, env).steps))
    evaluation, reached = Evaluation(every=steps // 20, episodes=20), None
    with tempfile.TemporaryDirectory() as out:
        with Trainer(**preset(algorithm, env), seed=seed, out=out, evaluation=evaluation, loggers=[]) as trainer:
            for report in trainer.iterate(steps):
                if goal is not None and not reached and report.evaluation and report.evaluation.return_mean >= goal:
                    reached = report.steps
        return steps, evaluate(load(f"{out}/best"), env, 20, seed=1000).return_mean, reached


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="*", default=list(TARGETS), metavar="ALGORITHM:ENV")
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    print("| task | steps | score of each seed | target first reached at step |\n|---|---|---|---|")
    for task in arguments.tasks:
        steps, scores, reached = zip(*(run(task, seed) for seed in range(arguments.seeds)), strict=True)
        firsts = "; ".join(f"{each:,}" if each else "never" for each in reached) if task in TARGETS else ""
        print(f"| {task} | {steps[0]:,} | {'; '.join(f'{score:.0f}' for score in scores)} | {firsts} |", flush=True)


if __name__ == "__main__":
    main()
