"""How long `paceline --help` takes, and resident memory over a million steps with a folder and evaluation (Linux)."""

import os
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path
from statistics import median

from paceline import DQN, PPO, Checkpoints, Evaluation, Trainer

STEPS, READINGS = 1_000_000, 5


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def main():
    command = [Path(sys.executable).with_name("paceline"), "--help"]
    seconds = timeit.repeat(lambda: subprocess.run(command, capture_output=True, check=True), number=1, repeat=11)
    print(f"paceline --help: {median(seconds):.3f} s")
    for algorithm in (PPO(epochs=4, minibatch=256), DQN(updates_per_step=0.05)):
        options = {"evaluation": Evaluation(50_000), "checkpoints": Checkpoints(5), "loggers": ["csv"]}
        with (
            tempfile.TemporaryDirectory() as out,
            Trainer(algorithm, "CartPole-v1", envs=16, out=out, **options) as trainer,
        ):
            readings = []
            for reading in range(1, READINGS + 1):
                trainer.train(STEPS * reading // READINGS)
                readings.append(f"{resident_megabytes():.0f}")
        print(f"{type(algorithm).__name__}, MB every {STEPS // READINGS:,} steps: {', '.join(readings)}")


if __name__ == "__main__":
    main()
