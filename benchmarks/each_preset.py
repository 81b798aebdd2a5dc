"""Shows that each algorithm and part learns with its preset, on seeds 0 to 2. Name rows to run only those.

A run stops once an evaluation of 20 greedy episodes reaches a little more than the goal. Its best policy is then scored
on 20 new ones.
"""

import argparse
import tempfile
from dataclasses import replace
from functools import cache

from paceline import Collector, Dataset, Evaluation, Trainer, evaluate, load, preset
from paceline.train.presets import find_preset

# The goal, and the evaluation that stops a run.
GOALS = {
    "CartPole-v1": (475, 498),
    "Pendulum-v1": (-250, -190),
    "paceline/BitFlip-v0": (0.9, 1),
    "paceline/Chain-v0": (1, 1),
}
CARTPOLE = "reinforce a2c npg trpo c51 qrdqn iqn fqf rainbow pqn discretesac dqfd gail".split()  # noqa: SIM905
ROWS = {name: (name, "CartPole-v1", {}) for name in CARTPOLE}
ROWS |= {name: (name, "Pendulum-v1", {}) for name in ("bdq", "ddpg", "td3", "redq", "tqc", "crossq")}
ROWS |= {
    "psrl": ("psrl", "paceline/Chain-v0", {}),
    "her": ("dqn", "paceline/BitFlip-v0", {}),
    "no-her": ("dqn", "paceline/BitFlip-v0", {"her": None}),
    "rnd": ("dqn", "paceline/Chain-v0", {}),
    "icm": ("dqn", "paceline/Chain-v0", {"curiosity": "ICM(minibatch=32)"}),
    "no-curiosity": ("dqn", "paceline/Chain-v0", {"curiosity": None}),
    "boltzmann": ("dqn", "CartPole-v1", {"exploration": "Boltzmann(0.5)"}),
    "ornstein-uhlenbeck": ("ddpg", "Pendulum-v1", {"exploration": "OrnsteinUhlenbeck()"}),
    "parameter-noise": ("ddpg", "Pendulum-v1", {"exploration": "ParameterNoise()"}),
}


@cache
def demonstrations():
    """Five episodes of a rule that balances the pole."""

    class Expert:
        def act(self, observation):
            return int(observation @ [0.1, 0.3, 3, 1] > 0)

    return Dataset(Collector("CartPole-v1", Expert()).collect(episodes=5).episodes)


def run(row, seed):
    name, env, changes = ROWS[row]
    arguments, steps = preset(name, env), find_preset(name, env).steps
    arguments["algorithm"] = algorithm = replace(arguments["algorithm"], **changes)
    arguments |= {"data": demonstrations() if algorithm.needs.demonstrations else None, "seed": seed, "loggers": []}
    with (
        tempfile.TemporaryDirectory() as out,
        Trainer(**arguments, out=out, evaluation=Evaluation(steps // 20, 20)) as trainer,
    ):
        report = trainer.train(steps, stop_at=GOALS[env][1])
        return evaluate(load(f"{out}/best"), env, 20, seed=1000).return_mean, report.steps, report.seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=list(ROWS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    print("| row | task | goal | score of each seed | thousands of steps | seconds |\n|---|---|---|---|---|---|")
    for row in options.rows:
        (scores, steps, seconds), env = zip(*(run(row, seed) for seed in options.seeds), strict=True), ROWS[row][1]
        cells = (
            ", ".join(f"{x:.{digits}g}" for x in each) for each, digits in ((scores, 3), ([x / 1000 for x in steps], 3))
        )
        print(
            f"| {row} | {env} | {GOALS[env][0]} | {' | '.join(cells)} | {sum(seconds) / len(seconds):.0f} |", flush=True
        )


if __name__ == "__main__":
    main()
