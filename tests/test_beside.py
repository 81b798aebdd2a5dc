"""Evaluation that runs beside training."""

import threading
import time
from dataclasses import replace

import gymnasium
import pytest
from games import Race
from toys import SMALL, Counter, Keep, metrics, same_weights

from paceline import Evaluation, Trainer, load


def evaluations(out):
    rows = [row for row in metrics(out) if "evaluation/episodes" in row]
    return {
        row.get("evaluation/at_step", row["steps"]): {
            k: v for k, v in row.items() if k.startswith("evaluation/") and "at_" not in k
        }
        for row in rows
    }


@pytest.mark.parametrize(("env", "others"), [("CartPole-v1", {}), (Race, {"self_play": True})])
def test_it_gives_the_same_scores_and_best_policy_under_the_steps_of_their_weights(env, others):
    keep, settings = Keep(), Evaluation(every=64, episodes=4)
    keep.on_episode_start = lambda _: threads.add(threading.current_thread())
    threads = set()
    for out, evaluation in (("in turn", settings), ("beside", replace(settings, parallel=True))):
        with Trainer(
            SMALL["ppo"], env, envs=2, out=out, evaluation=evaluation, callbacks=keep, loggers=[], **others
        ) as trainer:
            trainer.train(128)
        with Trainer.resume(out, env, callbacks=keep) as trainer:
            trainer.train(256)
    assert evaluations("beside") == evaluations("in turn") and list(evaluations("beside")) == [0, 64, 128, 192, 256]
    assert same_weights(load("beside/best"), load("in turn/best")) and threads == {threading.main_thread()}
    assert load("beside/best").about == load("in turn/best").about


def test_training_goes_on_meanwhile_and_closing_ends_it():
    gate = threading.Event()

    class Gated(gymnasium.Wrapper):
        def step(self, action):
            gate.wait(60)
            time.sleep(0.01)
            return super().step(action)

    evaluation = Evaluation(
        every=320, episodes=1, env=lambda: Gated(Counter([1] * 5_000, truncates=True)), parallel=True
    )
    with Trainer(SMALL["ppo"], Counter, envs=2, evaluation=evaluation, out="run", loggers=[]) as trainer:
        for report in trainer.iterate(10**6):
            assert report.evaluation is None
            if report.steps == 96:
                break
        gate.set()
    time.sleep(0.1)
    assert "paceline evaluation" not in [thread.name for thread in threading.enumerate()]
    with Trainer.resume("run", Counter, evaluation=Evaluation(every=320, episodes=1, parallel=True)) as resumed:
        assert resumed.train(128).evaluation_steps == 128


def test_an_error_in_it_reaches_the_trainer():
    evaluation = Evaluation(every=32, episodes=1, env=lambda: Counter(()), parallel=True)
    with pytest.raises(IndexError), Trainer(SMALL["ppo"], Counter, evaluation=evaluation, loggers=[]) as trainer:
        trainer.train(256)
