"""Files that earlier formats wrote open whole, and their runs go on as they would have."""

import shutil
from pathlib import Path

import pytest
from stored.write import RUNS

from paceline import Trainer, load


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize("rerun", [False, True])
def test_a_format_1_run_goes_on_as_it_would_have(name, rerun, caplog):
    shutil.copytree(Path(__file__).parent / "stored/format-1" / name, "run")
    algorithm, env = RUNS[name]
    same_program = {"envs": 2, "out": "run", "resume": True, "loggers": []}
    trainer = Trainer(algorithm, env, **same_program) if rerun else Trainer.resume("run", env)
    assert trainer.steps == 64 and not caplog.records
    trainer.train(128)
    expected, agent = load("run/later"), Trainer.resume("run", env).agent
    assert agent.weights().keys() == expected.weights().keys()
    for key, array in expected.weights().items():
        assert agent.weights()[key] == pytest.approx(array, rel=1e-4, abs=1e-5), key
    agent.observation_space.seed(0)
    observation = agent.observation_space.sample()
    assert agent.act(observation) == pytest.approx(expected.act(observation), abs=1e-4)
