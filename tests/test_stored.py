"""Files of each released format open whole, and their runs go on as they would have."""

import shutil
from pathlib import Path

import pytest
from stored.write import RUNS

from paceline import Trainer, load


@pytest.mark.parametrize("folder", sorted(Path(__file__).parent.glob("stored/format-*/*")), ids=lambda path: path.name)
@pytest.mark.parametrize("rerun", [False, True])
def test_a_stored_run_goes_on_as_it_would_have(folder, rerun, caplog):
    shutil.copytree(folder, "run")
    algorithm, env = RUNS[folder.name]
    if "compiled" in folder.name:
        pytest.importorskip("gymnax")
    same_program = {"envs": 2, "out": "run", "resume": True, "loggers": []}
    trainer = Trainer(algorithm, env, **same_program) if rerun else Trainer.resume("run", env)
    assert trainer.steps == 64 and not caplog.records
    trainer.train(128)
    expected, agent = load("run/later"), Trainer.resume("run", env).agent
    assert agent.weights().keys() == expected.weights().keys()
    for key, array in expected.weights().items():
        assert agent.weights()[key] == pytest.approx(array, rel=1e-4, abs=1e-5), key
    agent.observation_space.seed(0)
    given = agent.observation_space.sample(), False, [1, 0, 1] if "masks" in folder.name else None
    assert agent.act(*given) == pytest.approx(expected.act(*given), abs=1e-4)
