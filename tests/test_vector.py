"""Vector environments that users bring, and other libraries' environments."""

from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from toys import SMALL, UNIT, Clocked, Constant, Counter, Keep, Masked, same_weights

from paceline import PPO, ActionRepeat, Collector, Evaluation, PacelineError, Trainer, evaluate

every_mode = pytest.mark.parametrize("mode", AutoresetMode, ids=lambda mode: mode.name)


def vector(mode, *lengths, kind=SyncVectorEnv, **options):
    return kind([partial(Counter, [1] * length) for length in lengths], autoreset_mode=mode, **options)


@every_mode
def test_e2_no_row_leads_from_an_end_to_a_reset(mode):
    result = Collector(vector(mode, 3, copy=False), Constant()).collect(steps=6)
    assert result.batch["observation"].ravel().tolist() == [0, 1, 2, 0, 1, 2]
    assert result.batch["next_observation"].ravel().tolist() == [1, 2, 3, 1, 2, 3]
    assert result.batch["reward"].tolist() == [1] * 6 and result.stats.returns == (3, 3)
    assert [[info["t"] for info in episode.infos] for episode in result.episodes] == [[0, 1, 2, 3]] * 2


@every_mode
@pytest.mark.parametrize("batch_mode", ["truncate_episodes", "complete_episodes"])
def test_uneven_copies_give_learning_only_real_rows(mode, batch_mode):
    keep, make = Keep(), partial(vector, mode, 1, 3, 7)
    options = {"batch_mode": batch_mode, "evaluation": Evaluation(every=30, episodes=6)}
    Trainer(Clocked(), make, callbacks=keep, **options).train(100)
    for report, batch in zip(keep.reports, keep.batches, strict=True):
        assert report.losses == {"reward": 1, "rows": len(batch)} and len(batch) >= 12
        assert (batch["next_observation"] == batch["observation"] + 1).all()
    assert all(len(episode) == (1, 3, 7)[episode.env] == len(episode.infos) - 1 for episode in keep.ended)
    assert all(sorted(report.evaluation.returns) == [1, 1, 3, 3, 7, 7] for report in keep.evaluations)


@every_mode
def test_steps_and_episodes_can_be_collected_in_turn(mode):
    collector = Collector(vector(mode, 2, 5), Constant())
    for _ in range(3):
        assert 3 <= collector.collect(steps=3).stats.steps <= 4
        assert collector.collect(episodes=1).stats.returns == (2,)
        result = collector.collect(episodes=4)
        assert [episode.observations[-1, 0] for episode in result.episodes] == [2, 2, 5, 5]


@every_mode
@pytest.mark.parametrize("where", ["observation", "info"])
def test_nested_spaces_and_masks_pass_through(mode, where):
    spaces = Dict(a=UNIT, b=Tuple([Discrete(3, start=4)])), Dict(move=MultiDiscrete([2, 3]), push=Box(0, 5, (2,)))
    envs = SyncVectorEnv([partial(Masked, *spaces, where)] * 3, autoreset_mode=mode)
    assert Trainer(SMALL["ppo"], envs).train(200).steps >= 200


@pytest.mark.filterwarnings("ignore:.*fork")
def test_an_asynchronous_one_takes_calls_and_resumes_with_its_episodes_cut(caplog):
    make = partial(vector, AutoresetMode.NEXT_STEP, 3, 3, kind=AsyncVectorEnv, context="spawn")
    with Trainer(SMALL["ppo"], make, out="run") as trainer:
        assert trainer.call_envs("pay", [2, 2]) == [2, 2]
        assert trainer.train(32).collected.return_mean == 4
    with Trainer.resume("run", make) as resumed:
        assert resumed.train(64).collected.return_mean == 4
    assert "a vector environment cannot be replayed" in caplog.text


def test_the_seed_decides_the_run():
    a, b, c = (Trainer(SMALL["ppo"], gymnasium.make_vec("CartPole-v1", 4), seed=seed) for seed in (0, 0, 1))
    assert a.train(500).collected == b.train(500).collected != c.train(500).collected
    assert same_weights(a.agent, b.agent)


def test_mistakes_are_refused():
    with pytest.raises(PacelineError, match="envs is 3, but SyncVectorEnv has 2 copies"):
        Trainer(PPO(), vector("NextStep", 3, 3), envs=3)
    with pytest.raises(PacelineError, match="Evaluation needs its own copy"):
        Trainer(PPO(), vector("NextStep", 3), evaluation=Evaluation(every=10))
    with pytest.raises(PacelineError, match="cannot wrap the vector environment"):
        Trainer(PPO(preprocess=ActionRepeat()), vector("NextStep", 3))
    with pytest.raises(PacelineError, match="copy 1, at step 2: reward is NaN"):
        evaluate(Constant(), SyncVectorEnv([Counter, partial(Counter, [1, np.nan])]))
    silent = gymnasium.make_vec("CartPole-v1", 2)
    silent.metadata = {}
    with pytest.raises(PacelineError, match="does not say when it resets"):
        Trainer(PPO(), silent)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_ales_own(mode):
    ale = pytest.importorskip("ale_py.vector_env")
    envs = ale.AtariVectorEnv("pong", 2, autoreset_mode=mode, max_num_frames_per_episode=400, noop_max=0)
    ale.AtariVectorEnv("pong", 1, autoreset_mode="NextStep" if mode == "SameStep" else "SameStep")
    episodes = Collector(envs, Constant()).collect(episodes=4).episodes
    assert len({len(episode) for episode in episodes}) == 1 and 95 <= len(episodes[0]) <= 100
    for episode in episodes:  # Each stack carries on from the one before, to the final one.
        assert episode.truncated and (episode.observations[1:, -2] == episode.observations[:-1, -1]).all()


@pytest.mark.filterwarnings("ignore")
def test_envpool():
    envpool = pytest.importorskip("envpool")
    keep = Keep()
    Trainer(SMALL["dqn"], envpool.make_gymnasium("CartPole-v1", num_envs=4), callbacks=keep).train(600)
    assert len(keep.ended) > 10
    for episode in keep.ended:
        assert [info["elapsed_step"] for info in episode.infos] == [*range(len(episode) + 1)]
        assert episode.rewards.sum() == len(episode) and abs(episode.observations[0]).max() <= 0.05
    with pytest.raises(PacelineError, match="Set its batch_size"):
        Trainer(PPO(), envpool.make_gymnasium("CartPole-v1", num_envs=4, batch_size=2))


@pytest.mark.filterwarnings("ignore")
def test_dm_control_trains_on_workers_and_resumes_exactly(monkeypatch, caplog):
    monkeypatch.setenv("MUJOCO_GL", "disable")
    pytest.importorskip("dm_control")
    env, limit = "dm_control/cartpole-swingup-v0", {"max_episode_steps": 20}
    whole = Trainer(SMALL["sac"], env, env_kwargs=limit, envs=2)
    whole.train(160)
    with Trainer(SMALL["sac"], env, env_kwargs=limit, envs=2, workers=1, out="run") as trainer:
        trainer.train(96)
    resumed = Trainer.resume("run", workers=0)
    resumed.train(160)
    assert same_weights(whole.agent, resumed.agent) and "brought back" not in caplog.text
