"""Trains on games of many agents, and prints what each seed reaches on episodes that training never saw."""

import argparse
import runpy
import tempfile
import time
from pathlib import Path

import numpy as np

from paceline import QMIX, VDN, Batch, Evaluation, Trainer, evaluate, load, load_policies, preset
from paceline.train.presets import find_preset

EXAMPLES, SPREAD = Path(__file__).resolve().parent.parent / "examples", "mpe/simple_spread-v4"


def two_cartpoles(seed, out):
    example = runpy.run_path(EXAMPLES / "two_cartpoles.py")
    steps = example["train"](seed, out=out, loggers=[]).steps
    score = evaluate(load_policies(f"{out}/best"), example["TwoCartPoles"], 100, envs=20, seed=1000).return_mean
    return f"{score:.0f} at {steps / 1000:.0f}k"


def two_step(seed, out):
    train = runpy.run_path(EXAMPLES / "two_step.py")["train"]
    return f"QMIX {train(QMIX, seed):g}, VDN {train(VDN, seed):g}"


def spread(algorithm, **options):
    def run(seed, out):
        steps, arguments = find_preset(algorithm, SPREAD).steps, preset(algorithm, SPREAD) | options
        with Trainer(**arguments, seed=seed, out=out, evaluation=Evaluation(steps // 10, 100), loggers=[]) as trainer:
            trainer.train(steps)
        best = load_policies(f"{out}/best") if options else load(f"{out}/best")
        stats = evaluate(best, episodes=500, envs=25, seed=1000)
        return f"{stats.return_mean:.1f} ± {stats.return_std / 500**0.5:.1f}"

    return run


def self_play(env):
    """As `paceline train ppo ENV --self-play` does it."""

    def run(seed, out):
        started, steps = time.perf_counter(), find_preset("ppo", env).steps
        options = {"evaluation": Evaluation(steps // 20, 200), "loggers": []}
        with Trainer(**preset("ppo", env, self_play=True), seed=seed, out=out, **options) as trainer:
            trainer.train(steps)
        seconds = time.perf_counter() - started
        seats = evaluate(load(f"{out}/best"), episodes=2_000, envs=50, seed=1000).matches["random"].seats.values()
        return " and ".join(f"{own.wins}-{own.draws}-{own.losses}" for own in seats) + f" in {seconds:.0f} s"

    return run


def timeslices(seed, out):
    """A million rows of two policies, with ten columns."""
    rng, results = np.random.default_rng(seed), []
    columns = {f"column {number}": rng.random((500_000, 1 + 7 * (number < 2)), np.float32) for number in range(9)}
    batch = Batch(
        {name: columns | {"step": np.arange(500_000) * 2 + turn} for turn, name in enumerate("ab")}, 1_000_000
    )
    for k in (1, 100):
        started = time.perf_counter()
        slices = batch.timeslices(k)
        cut = time.perf_counter() - started
        Batch.concat(slices)
        results.append(f"k={k}: {cut:.2f} s, {time.perf_counter() - started:.2f} s with concat")
        del slices
    return ", ".join(results)


TASKS = {
    "two-cartpoles": two_cartpoles,
    "two-step": two_step,
    "spread-random": lambda seed, out: f"{evaluate('random', SPREAD, 500, envs=25, seed=1000 + seed).return_mean:.1f}",
    "spread-mappo-each": spread("mappo", policy_for="agent"),
    "spread-ppo-each": spread("ppo", policy_for="agent"),
    "spread-mappo-shared": spread("mappo"),
    "spread-ppo-shared": spread("ppo"),
    "tictactoe": self_play("classic/tictactoe-v3"),
    "connect-four": self_play("classic/connect_four-v3"),
    "timeslices": timeslices,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), help=", ".join(TASKS))
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2])
    options = parser.parse_args()
    for task in options.tasks:
        for seed in options.seeds:
            with tempfile.TemporaryDirectory() as out:
                print(f"| {task} | seed {seed} | {TASKS[task](seed, out)} |", flush=True)


if __name__ == "__main__":
    main()
