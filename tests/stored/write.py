"""Writes the runs that later versions must open: `python write.py FOLDER`, with the version that is to be kept.

Each run is saved after two rounds, beside the policy that the same version has after two more.
"""

import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.append(str(Path(__file__).parent.parent))

from toys import SMALL, Screen

from paceline import PPO, Trainer

TINY = PPO(hidden=(2,), rollout=16, minibatch=16, epochs=2)
RUNS = {
    "mask-in-info": (TINY, "Taxi-v4"),
    "image": (TINY, Screen),
    "dqn": (SMALL["dqn"], "CartPole-v1"),
    "sac": (SMALL["sac"], "Pendulum-v1"),
}

if __name__ == "__main__":
    for name, (algorithm, env) in RUNS.items():
        with TemporaryDirectory() as out, Trainer(algorithm, env, envs=2, out=out, loggers=[]) as trainer:
            trainer.train(64)
            skipped = shutil.ignore_patterns(".lock", "best", "0" * 12 + ".*")
            kept = shutil.copytree(out, Path(sys.argv[1], name), ignore=skipped)
            trainer.train(128)
            trainer.agent.save(kept / "later")
