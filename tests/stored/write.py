"""Writes the runs that later versions must open: `python write.py FOLDER NAME...`, with the version to be kept.

Each run is saved after two rounds, beside the policy that the same version has after two more.
"""

import shutil
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.append(str(Path(__file__).parent.parent))

from games import Race
from gymnasium.spaces import Discrete
from toys import SMALL, UNIT, Masked, Screen

from paceline import PPO, Trainer

TINY = PPO(hidden=(2,), rollout=16, minibatch=16, epochs=2)
_SEEING = {
    "memory_size": 4,
    "sequence": 3,
    "window": 3,
    "previous_action": True,
    "preprocess": "normalize frame_stack(2)",
}
RUNS = {
    "mask-in-info": (TINY, "Taxi-v4"),
    "image": (TINY, Screen),
    "dqn": (SMALL["dqn"], "CartPole-v1"),
    "sac": (SMALL["sac"], "Pendulum-v1"),
    "gru-masks": (replace(SMALL["dqn"], memory="gru", **_SEEING), partial(Masked, UNIT, Discrete(3), "info")),
    "lstm-beta": (replace(TINY, memory="lstm", distribution="beta", **_SEEING), "Pendulum-v1"),
    "attention-compiled": (replace(TINY, memory="attention", **_SEEING), "gymnax/CartPole-v1"),
    "game": (TINY, Race),
}

if __name__ == "__main__":
    for name in sys.argv[2:]:
        algorithm, env = RUNS[name]
        with TemporaryDirectory() as out, Trainer(algorithm, env, envs=2, out=out, loggers=[]) as trainer:
            trainer.train(64)
            skipped = shutil.ignore_patterns(".lock", "best", "0" * 12 + ".*")
            kept = shutil.copytree(out, Path(sys.argv[1], name), ignore=skipped)
            trainer.train(128)
            trainer.agent.save(kept / "later")
