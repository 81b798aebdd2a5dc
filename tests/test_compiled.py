import os
import signal
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from pytest import approx
from toys import LINE, SMALL, UNIT, Clocked, Constant, Keep, learned, metrics, same_weights

from paceline import (
    DQN,
    PPO,
    ActionRepeat,
    Callback,
    Collector,
    CompiledEnv,
    Evaluation,
    FrameStack,
    Linear,
    Logger,
    PacelineError,
    Trainer,
    evaluate,
    load,
    train_seeds,
)


class Counting(CompiledEnv):
    """Counts 0, 1, 2, 3 and pays `pay` a step."""

    observation_space, action_space = LINE, Discrete(2)

    def __init__(self, truncates=False, pay=1):
        self.truncates, self.pay = truncates, pay

    def reset(self, key):
        return 0, jnp.zeros(1), {"t": 0}

    def step(self, key, t, action):
        ended = t == 2
        return t + 1, self.show(t + 1), self.pay, ended & (not self.truncates), ended & self.truncates, {"t": t + 1}

    def show(self, t):
        return jnp.full(1, t)

    def set_pay(self, pay):
        self.pay = pay


class Still(Counting):
    def show(self, t):
        return jnp.zeros(1)


class Wandering(CompiledEnv):
    """Random lengths, a key in its state, nested spaces, and a mask. A forbidden action pays -1000."""

    observation_space = Dict(place=UNIT, kind=Discrete(3, start=5))

    def __init__(self, action_space=None):
        self.action_space = action_space or Discrete(3, start=-1)

    def reset(self, key):
        return self._next(key)

    def step(self, key, state, action):
        choice = action["choice"][0] if isinstance(action, dict) else action + 1
        reward = jnp.where(state[1][choice], jax.random.normal(key), -1000)
        state, observation, info = self._next(state[0])
        return state, observation, reward, jax.random.uniform(key) < 0.15, False, info

    def _next(self, key):
        key, *others = jax.random.split(key, 3)
        mask = jnp.arange(3) != jax.random.randint(others[0], (), 0, 3)
        return (
            (key, mask),
            {"place": jax.random.uniform(others[1], (1,)), "kind": 5 + mask.argmin()},
            {"action_mask": mask},
        )


@pytest.mark.parametrize("scripted", [False, True])
def test_e2_rows_and_infos_are_those_of_any_environment(scripted):
    agent = Constant() if scripted else Trainer(SMALL["ppo"], Counting).agent
    collector = Collector(Counting(), agent, envs=2)
    result = collector.collect(steps=11)
    assert result.batch["observation"].ravel().tolist() == [0, 0, 1, 1, 2, 2, 0, 0, 1, 1, 2]
    assert (result.batch["next_observation"] == result.batch["observation"] + 1).all()
    assert result.batch["episode"].tolist() == [0, 1, 0, 1, 0, 1, 2, 3, 2, 3, 2] and result.stats.returns == (3, 3, 3)
    episodes = collector.collect(episodes=101).episodes
    assert [[info["t"] for info in episode.infos] for episode in episodes] == [[0, 1, 2, 3]] * 101


def test_e7_a_time_limit_truncates_and_keeps_the_final_observation():
    pytest.importorskip("gymnax")
    agent = Trainer(SMALL["sac"], "gymnax/Pendulum-v1").agent
    for episode in Collector(None, agent, envs=2).collect(episodes=2).episodes:
        assert len(episode) == 200 and episode.truncated and not episode.terminated
        (cos, sin, _), (new_cos, new_sin, speed) = episode.observations[-2:]
        assert np.arctan2(new_sin * cos - new_cos * sin, new_cos * cos + new_sin * sin) == approx(
            0.05 * speed, abs=1e-4
        )


@pytest.mark.parametrize(("env", "value"), [(Counting(), 1.75), (Still(truncates=True), 2)])
def test_time_limits_bootstrap(env, value):
    dqn = DQN(
        gamma=0.5, hidden=(32,), learning_rate=Linear(1e-2, 1e-4, 3000), warmup=100, target_sync_updates=20, epsilon=1
    )
    trainer = Trainer(dqn, env, envs=2)
    assert trainer.train(3500).updates == (3520 - 100) // 4
    assert np.ravel(learned(trainer).algorithm.policy.network(jnp.zeros((1, 1))).values) == approx(value, abs=0.05)


@pytest.mark.parametrize(
    "algorithm",
    [
        replace(SMALL["ppo"], memory="lstm", memory_size=8, previous_action=True, preprocess=[ActionRepeat(2)]),
        replace(SMALL["dqn"], preprocess=[FrameStack(2)]),
    ],
)
def test_splitting_iterating_and_resuming_change_nothing(algorithm):
    options = {"envs": 2, "evaluation": Evaluation(every=200, episodes=3), "loggers": []}
    whole = Trainer(algorithm, Wandering, out="whole", **options)
    whole.train(640)
    for _ in Trainer(algorithm, Wandering, out="split", **options).iterate(100):
        pass
    resumed = Trainer.resume("split", Wandering)
    resumed.train(640)
    assert same_weights(whole.agent, resumed.agent) and metrics("whole") == metrics("split")
    rows = metrics("whole")
    assert [row["steps"] for row in rows] == [*range(0, 641, 32)]
    assert [row["steps"] for row in rows if "evaluation/return_mean" in row] == [0, 224, 416, 608]
    assert min(row.get("collected/return_mean", 0) for row in rows) > -50  # No forbidden action.
    assert evaluate(load("whole/best"), Wandering(), 20, explore=True).return_mean > -50


def test_callbacks_see_the_run_that_there_is_without_them_and_resume_with_it():
    algorithm, env = SMALL["ppo"], Wandering(Dict(choice=MultiDiscrete([3]), push=Box(0, 4, (2,))))
    plain, keep, again = Trainer(algorithm, env, envs=2), Keep(), Keep()
    first = Trainer(algorithm, env, envs=2, callbacks=keep, out="run")
    assert first.train(96).collected.returns == approx(plain.train(96).collected.returns)
    for name, array in plain.agent.weights().items():
        assert first.agent.weights()[name] == approx(array, abs=1e-5)
    Trainer.resume("run", env, callbacks=again).train(160)
    for episode in keep.ended + again.ended:
        assert (episode.action_masks == [info["action_mask"] for info in episode.infos[:-1]]).all()
        assert (episode.actions["push"] >= 0).all() and (episode.actions["push"] <= 4).all()
    assert keep.ended[-1].log_probs.shape == keep.ended[-1].rewards.shape


def test_transforms_whole_episodes_and_calls():
    class Double(Callback):
        def transform(self, batch):
            batch["reward"] = 2 * batch["reward"]
            return batch

    trainer = Trainer(
        Clocked(), env := Counting(), envs=2, callbacks=Double(), batch_mode="complete_episodes", out="run"
    )
    report = trainer.train(1)
    assert report.losses == {"reward": 2, "rows": 12} and report.collected.returns == (3,) * 4
    trainer.call_envs("set_pay", 5)
    assert trainer.train(13).collected.return_mean == 15 and env.pay == 1
    assert Trainer.resume("run", env, algorithm=Clocked(), callbacks=Double()).train(25).collected.return_mean == 15


def test_an_interruption_leaves_a_checkpoint_with_every_row_logged():
    class Interrupt(Logger):
        def write(self, report):
            if report.steps == 320:
                os.kill(os.getpid(), signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        Trainer(SMALL["ppo"], Counting, envs=2, out="run", loggers=Interrupt()).train(10**9)
    resumed = Trainer.resume("run", Counting, loggers=[])
    assert [row["steps"] for row in metrics("run")] == [*range(32, resumed.steps + 1, 32)]


class Broken(Counting):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def reset(self, key):
        return 0, jnp.zeros(1), {"action_mask": jnp.ones(2)}

    def step(self, key, t, action):
        result = {"observation": jnp.ones(1), "reward": 0.0, "mask": jnp.ones(2)}
        if self.fault == "shape":
            result["observation"] = 1.0
        else:
            result[self.fault] *= jnp.where(t == 6, 0 if self.fault == "mask" else jnp.nan, 1)
        return t + 1, result["observation"], result["reward"], False, False, {"action_mask": result["mask"]}


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("reward", "copy 0, at step 7: reward is NaN"),
        ("observation", "copy 0, at step 7: observation is NaN"),
        ("mask", "copy 0, at step 7: action_mask allows no action"),
        ("shape", r"observation has shape \(\), but its space"),
    ],
)
def test_n1_a5_a7_faults_are_named_and_never_saved(fault, said):
    with pytest.raises(PacelineError, match=said):
        Trainer(SMALL["ppo"], Broken(fault), out="run").train(1000)
    assert fault == "shape" or Trainer.resume("run", Broken(fault)).steps == 0


@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_each_of_many_seeds_is_the_run_that_it_would_be_alone(name):
    options = {"envs": 2, "evaluation": Evaluation(every=64, episodes=2)}
    runs = train_seeds(SMALL[name], Wandering, [3, 7], 96, out="runs", **options)
    alone = Trainer(SMALL[name], Wandering, seed=7, **options)
    for ours, theirs in zip(runs[1].reports, alone.iterate(96), strict=True):
        assert ours.collected.returns == approx(theirs.collected.returns) and ours.losses == approx(
            theirs.losses, abs=1e-4
        )
        assert (ours.evaluation is None) == (theirs.evaluation is None)
    assert runs[1].best_score == approx(alone.best_score) and not same_weights(runs[0].agent, runs[1].agent)
    assert same_weights(load("runs/seed-3/last"), runs[0].agent)
    Trainer.resume("runs/seed-3", Wandering).train(128)
    runs = train_seeds(SMALL[name], Wandering, [3, 7], 160, out="runs", resume=True, **options)
    assert [[report.steps for report in run.reports] for run in runs] == [[160], [128, 160]]
    assert [row["steps"] for row in metrics("runs/seed-7")] == [*range(0, 161, 32)]


def test_ppo_solves_gymnax_cartpole_with_its_parameters():
    gymnax = pytest.importorskip("gymnax")
    trainer = Trainer(PPO(), "gymnax/CartPole-v1", env_kwargs={"max_steps_in_episode": 200}, out="run", loggers=[])
    trainer.train(60_000)
    assert 190 < evaluate(load("run/last")).return_mean <= 200
    env, params = gymnax.make("CartPole-v1")
    assert evaluate(trainer.agent, (env, params.replace(max_steps_in_episode=9))).return_mean == 9
    assert evaluate(trainer.agent, "CartPole-v1").return_mean > 150
    with pytest.raises(PacelineError, match="Did you mean 'gravity'"):
        Trainer(PPO(), "gymnax/CartPole-v1", env_kwargs={"gravty": 1})
    with pytest.raises(PacelineError, match="needs a compiled environment"):
        train_seeds(PPO(), "CartPole-v1", 2, 100)


def test_a_state_may_start_as_whole_numbers_and_any_sampler_works():
    class Falling(Counting):
        default_params = None

        def reset(self, key):
            return (0, 0), jnp.zeros(1), {}

        def step(self, key, state, action):
            place, speed = state
            return (place + speed, speed + 0.25), jnp.zeros(1), place, speed > 0.6, jax.random.poisson(key, 1) < 0, {}

    assert Trainer(Clocked(), Falling()).train(1).collected.return_mean == 0.25 + 0.75


def test_a_callback_can_be_added_on_resume():
    Trainer(SMALL["ppo"], Counting, envs=2, out="run").train(32)
    Trainer.resume("run", Counting, callbacks=(keep := Keep())).train(64)
    assert [episode.observations.ravel().tolist() for episode in keep.ended] == [[0, 1, 2, 3]] * 8


def test_a_mask_that_only_steps_give_is_refused():
    class Late(Broken):
        reset = Counting.reset

    with pytest.raises(PacelineError, match="had none at the first reset"):
        Trainer(PPO(), Late("mask"))


def test_a_failing_seed_is_named_and_the_others_are_saved():
    class Late(Counting):
        def step(self, key, t, action):
            return t + 1, jnp.zeros(1), jnp.where(t == 20, jnp.nan, 0), False, False, {}

    with pytest.raises(PacelineError, match=r"Seed 4: .*at step 21: reward is NaN"):
        train_seeds(Clocked(), Late, [4, 5], 10_000, envs=1, out="runs")
    resumed = Trainer.resume("runs/seed-5", Late, algorithm=Clocked())
    assert 0 < resumed.steps == metrics("runs/seed-5")[-1]["steps"]


def test_a_gymnax_wrapper_is_not_bypassed():
    gymnax, wrappers = pytest.importorskip("gymnax"), pytest.importorskip("gymnax.wrappers")
    env = wrappers.FlattenObservationWrapper(gymnax.make("Catch-bsuite")[0])
    (episode,) = Collector(env, Trainer(SMALL["ppo"], env).agent).collect(episodes=1).episodes
    assert episode.observations.shape == (10, 50) and episode.observations[-1, :45].sum() == 0
