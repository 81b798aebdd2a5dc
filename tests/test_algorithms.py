"""Each algorithm's maths, against losses and values that are worked out by hand."""

import itertools
import math
from dataclasses import replace
from statistics import NormalDist

import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from pytest import approx
from toys import LINE, SMALL, TASKS, UNIT, Counter, column, counters, lane, learned, same_weights

from paceline import (
    DQN,
    PPO,
    SAC,
    Collector,
    Dataset,
    Evaluation,
    Linear,
    PacelineError,
    Spaces,
    Trainer,
    evaluate,
    preset,
)
from paceline.algorithms.ppo import Rows
from paceline.maths import noise
from paceline.maths.random import as_key
from paceline.train.presets import PRESETS

KEY = as_key(np.array([5, 6], np.uint32))


def with_weights(network, values):
    return replace(network, vector=jnp.array(values, jnp.float32))


@pytest.mark.parametrize(
    ("settings", "gain", "error"),
    [
        ({}, (1.2 - 5 - 0.8) / 3, (4 + 1 + 0) / 3),
        ({"clip": None}, (2 - 5 - 0.5) / 3, 5 / 3),
        ({"clip": Linear(0.2, 0.4, 200)}, (1.3 - 5 - 0.7) / 3, 5 / 3),
        ({"dual_clip": 3}, (1.2 - 3 - 0.8) / 3, 5 / 3),
        ({"value_clip": 0.25}, (1.2 - 5 - 0.8) / 3, (2.75**2 + 1 + 0.75**2) / 3),
        ({"kl_penalty": 2}, (1.2 - 5 - 0.8) / 3, 5 / 3),
    ],
)
def test_ppo_loss(settings, gain, error):
    ppo = PPO(hidden=(), entropy_weight=0.1, **settings)
    state = ppo.init(Spaces(LINE, Discrete(2)), KEY)
    even, always_one = with_weights(state.policy.network, [0, 0, 0, 0]), with_weights(state.critic, [0, 1])
    ratios, advantages, targets = np.array([2, 5, 0.5, 1e30]), jnp.array([1.0, -1, -1, 9]), jnp.array([3.0, 0, 1, 9])
    valid = jnp.array([True, True, True, False])
    rows, features = Rows(jnp.zeros(4, int), np.log(0.5 / ratios), jnp.zeros(4), advantages, targets), jnp.zeros((4, 1))
    total, figures = ppo.objective(even(features), always_one(features)[:, 0], rows, valid, 100.0, 2.0)
    kl = np.mean(ratios[:3] - 1 - np.log(ratios[:3]))
    assert figures["kl"] == approx(kl)
    assert total == approx(-gain + 0.5 * error - 0.1 * math.log(2) + 2 * kl * ("kl_penalty" in settings), rel=1e-5)


@pytest.mark.parametrize(("double", "best"), [(True, 10), (False, 20)])
def test_dqn_target(double, best):
    dqn = DQN(hidden=(), dueling=False, double=double, gamma=0.5, target_sync_updates=2)
    state = dqn.init(Spaces(LINE, Discrete(2)), KEY)
    online, target = with_weights(state.target, [0, 0, 2, 1]), with_weights(state.target, [0, 0, 10, 20])
    state = state._replace(policy=replace(state.policy, network=online), target=target)
    rows = {"replayed": lane([1, 4], actions=column([1, 0], np.int32))._replace(weight=jnp.array([0.5]))}
    state, losses, errors = dqn.update(state, rows, 0.0, KEY)
    wanted = 1 + 0.5 * 4 + 0.25 * best
    assert errors[0] == approx(1 - wanted) and losses["td"] == approx(0.5 * (wanted - 1 - 0.5))
    assert (state.target.vector == target.vector).all()
    state = dqn.update(state, rows, 0.0, KEY)[0]
    assert (state.target.vector == state.policy.network.vector).all()


def test_dueling_head_centres_its_advantages():
    network = DQN(hidden=()).init(Spaces(LINE, Discrete(2)), KEY).target
    assert with_weights(network, [0, 0, 0, 5, 1, 3])(jnp.zeros((1, 1))).values.tolist() == [[4, 6]]


def test_sac_losses_targets_and_temperature():
    sac = SAC(hidden=(), gamma=0.5, temperature=2, tau=0.1, learning_rate=1e-4)
    state = sac.init(Spaces(LINE, UNIT), KEY)
    critics, targets = with_weights(state.critics, [0, 1, 0, 0, 0, 3]), with_weights(state.critics, [0, 0, 7, 0, 0, 5])
    standard = replace(state.policy, network=with_weights(state.policy.network, [0, 0, 0, 0]))
    state = state._replace(policy=standard, critics=critics, targets=targets)
    after, losses, _ = sac.update(state, {"replayed": lane([1], actions=jnp.full((1, 1, 1), 0.5))}, 0.0, KEY)

    now, later = (NormalDist().inv_cdf(u) for u in noise(KEY, (2, 1, 1)).ravel().tolist())
    log_now, log_later = (math.log(NormalDist().pdf(u) / (1 - math.tanh(u) ** 2)) for u in (now, later))
    target = 1 + 0.5 * (5 - 2 * log_later)
    assert losses["critic"] == approx(0.5 * ((0.5 - target) ** 2 + (3 - target) ** 2), rel=1e-4)
    assert losses["actor"] == approx(2 * log_now - math.tanh(now), abs=1e-3)
    assert after.targets.vector == approx(np.array(0.9 * targets.vector + 0.1 * after.critics.vector), abs=1e-6)
    assert -log_now > -1 and after.log_temperature == approx(math.log(2) - 1e-4, abs=1e-6)


class Still(Counter):
    """One observation, so that a time limit cannot be seen coming."""

    def step(self, action):
        return np.zeros(1, np.float32), *super().step(action)[1:]


@pytest.mark.parametrize("name", ["ppo", "dqn", "sac"])
@pytest.mark.parametrize(
    ("make", "truncates", "value"), [(Counter, False, 1 + 0.5 + 0.25), (Still, True, 1 / (1 - 0.5))]
)
def test_known_values_with_and_without_a_time_limit(name, make, truncates, value):
    shared = {"gamma": 0.5, "hidden": (32,), "learning_rate": Linear(1e-2, 1e-4, 3000)}
    algorithm = {
        "ppo": PPO(normalize_rewards=False, rollout=32, **shared),
        "dqn": DQN(warmup=100, target_sync_updates=20, epsilon=1, **shared),
        "sac": SAC(warmup=100, batch=32, tau=0.05, temperature=1e-6, learn_temperature=False, **shared),
    }[name]
    kwargs = {"truncates": truncates, "action_space": UNIT if name == "sac" else None}
    trainer = Trainer(algorithm, make, env_kwargs=kwargs, envs=2, loggers=[])
    trainer.train(3500)
    state = learned(trainer).algorithm
    start = state.policy.features(jnp.zeros((1, 1)))
    estimate = {
        "ppo": lambda: state.critic(start),
        "dqn": lambda: state.policy.network(start).values,
        "sac": lambda: state.critics(start, jnp.zeros((1, 1))),
    }[name]()
    assert np.ravel(estimate) == approx(value, abs=0.05)


class Patience(gymnasium.Env):
    """A high first action pays 0.3 at once. A low one pays nothing, and then 1."""

    observation_space = Discrete(3)

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.waited = False
        return 0, {}

    def step(self, action):
        if self.waited:
            return 2, 1.0, True, False, {}
        self.waited = np.ravel(action)[0] < 10.5
        return (1, 0.0, False, False, {}) if self.waited else (2, 0.3, True, False, {})


@pytest.mark.parametrize(("gamma", "best"), [(0.9, 1), (0.1, 0.3)])
@pytest.mark.parametrize(
    ("algorithm", "actions"),
    [
        (PPO(learning_rate=3e-3), Discrete(2, start=10)),
        (PPO(learning_rate=3e-3), Box(10, 11, (1,))),
        (DQN(warmup=200, learning_rate=3e-3, target_sync_updates=20, prioritized=True), Discrete(2, start=10)),
        (SAC(warmup=200, learning_rate=3e-3, batch=32, temperature=0.05, tau=0.05), Box(10, 11, (1,))),
    ],
    ids=["ppo-choice", "ppo-box", "dqn", "sac"],
)
def test_the_discount_decides_whether_waiting_is_learned(algorithm, actions, gamma, best):
    trainer = Trainer(replace(algorithm, gamma=gamma, hidden=(16,)), lambda: Patience(actions), loggers=[])
    trainer.train(4000)
    assert evaluate(trainer.agent, lambda: Patience(actions), 1).return_mean == best


def test_sac_temperature_settles_at_the_target_entropy():
    class Aim(Counter):
        def step(self, action):
            return super().step(action)[0], -4 * float(action[0] - 0.3) ** 2, True, False, {}

    sac = SAC(hidden=(32,), batch=64, warmup=100, learning_rate=Linear(1e-2, 1e-3, 3000), target_entropy=-0.5)
    trainer = Trainer(sac, lambda: Aim(action_space=UNIT), loggers=[])
    losses = trainer.train(4000).losses
    # The best policy is normal with variance temperature / 8.
    variance = math.exp(2 * -0.5) / (2 * math.pi * math.e)
    assert losses["entropy"] == approx(-0.5, abs=0.1) and losses["temperature"] == approx(8 * variance, rel=0.25)
    assert trainer.agent.act(np.zeros(1)) == approx(0.3, abs=0.05)


def train_ppo(steps=128, **settings):
    ppo = PPO(**{"hidden": (8,), "rollout": 32, "minibatch": 16, "epochs": 4} | settings)
    trainer = Trainer(ppo, "CartPole-v1", envs=2, loggers=[])
    return trainer, list(trainer.iterate(steps))


def test_ppo_ratios_are_one_until_the_weights_move():
    _, reports = train_ppo(256, learning_rate=0)
    assert [report.losses["kl"] for report in reports] == approx([0] * 4, abs=1e-9)
    assert [report.updates for report in reports] == [16, 32, 48, 64]


@pytest.mark.parametrize("minibatch", [16, 64])
def test_ppo_stops_early_on_kl(minibatch):
    assert train_ppo(64, learning_rate=0.05, kl_stop=1e-5, minibatch=minibatch)[1][0].updates == 1


@pytest.mark.parametrize(("target", "penalties"), [(1e-9, [2, 4]), (10, [0.5, 0.25])])
def test_ppo_penalty_adapts_to_the_kl(target, penalties):
    _, reports = train_ppo(clip=None, kl_penalty=1, kl_target=target)
    assert [report.losses["kl_penalty"] for report in reports] == penalties


@pytest.mark.parametrize("epochs", [1, 3])
def test_recomputed_advantages_matter_from_the_second_epoch(epochs):
    plain, fresh = (train_ppo(epochs=epochs, learning_rate=0.01, recompute_advantages=on)[0] for on in (False, True))
    gap = max(np.abs(array - fresh.agent.weights()[name]).max() for name, array in plain.agent.weights().items())
    assert gap < 1e-5 if epochs == 1 else gap > 1e-3


def test_ppo_learns_from_every_row_of_uneven_episodes_and_from_no_padding():
    ppo = PPO(hidden=(8,), rollout=4, minibatch=4, epochs=1, learning_rate=0)
    trainer = Trainer(ppo, counters(3, 11), envs=2, batch_mode="complete_episodes", loggers=[])
    report, weights = trainer.train(1), trainer.agent.weights()
    seen = [0, 1, 2, 0, 1, 2, *range(11)]
    assert (report.steps, report.updates, weights["normalizer.rows"]) == (17, 5, 17)
    assert (weights["normalizer.mean"][0], weights["normalizer.variance"][0]) == approx((np.mean(seen), np.var(seen)))


def test_off_policy_updates_keep_to_their_ratio_after_the_warm_up():
    trainer = Trainer(replace(SMALL["sac"], warmup=40, updates_per_step=0.3), "Pendulum-v1", loggers=[])
    reports = list(trainer.iterate(96))
    assert [report.updates for report in reports] == [0, 0, 2, 7, 12, 16]
    assert [bool(report.losses) for report in reports] == [False, False, True, True, True, True]


@pytest.mark.parametrize(
    ("algorithm", "actions"),
    [
        (DQN(), UNIT),
        (DQN(), Dict({"a": UNIT, "b": MultiDiscrete([2, 2])})),
        (SAC(), Discrete(2)),
        (SAC(), LINE),
        (SAC(), Box(-3.4e38, 3.4e38, (1,))),
        (SAC(), Dict({"a": UNIT, "b": Discrete(2)})),
    ],
)
def test_a7_the_wrong_action_space_is_refused_by_name(algorithm, actions):
    with pytest.raises(PacelineError, match=r"needs.*Use PPO") as error:
        Trainer(algorithm, lambda: Counter(action_space=actions))
    assert str(actions) in str(error.value)


@pytest.mark.parametrize("name", ["ppo", "dqn", "sac"])
def test_a_seed_repeats_and_its_neighbour_differs(name):
    trainers = [Trainer(SMALL[name], TASKS[name], envs=2, seed=seed, loggers=[]) for seed in (0, 0, 1)]
    for trainer in trainers:
        trainer.train(128)
    assert same_weights(trainers[0].agent, trainers[1].agent) and not same_weights(trainers[0].agent, trainers[2].agent)


@pytest.mark.parametrize(
    ("name", "env", "goal", "steps"),
    [
        ("ppo", "CartPole-v1", 475, 100_000),
        ("dqn", "CartPole-v1", 475, 100_000),
        ("sac", "Pendulum-v1", -200, 20_000),
        ("ppo", "Pendulum-v1", -300, 400_000),
    ],
)
def test_presets_learn_on_four_of_five_seeds(name, env, goal, steps):
    evaluation = Evaluation(every=steps // 20, episodes=20)
    trainers = (Trainer(**preset(name, env), seed=seed, evaluation=evaluation, loggers=[]) for seed in range(5))
    reached = (trainer.train(steps, stop_at=goal).evaluation.return_mean >= goal for trainer in trainers)
    assert 4 in itertools.accumulate(reached)  # Stops at the fourth.


@pytest.mark.parametrize(("name", "env", "goal"), [("trpo", "CartPole-v1", 475), ("psrl", "paceline/Chain-v0", 1)])
def test_quick_presets_learn_on_two_of_three_seeds(name, env, goal):
    options = {"evaluation": Evaluation(every=2_000, episodes=10), "loggers": []}
    reports = [Trainer(**preset(name, env), seed=seed, **options).train(50_000, stop_at=goal) for seed in range(3)]
    assert sum(report.evaluation.return_mean >= goal for report in reports) >= 2


@pytest.mark.parametrize(("name", "task"), [(name, task) for name, tasks in PRESETS.items() for task in tasks])
def test_every_preset_fits_its_task(name, task):
    if task.startswith(("mpe/", "classic/")):
        with Trainer(**preset(name, task) | {"envs": 1}) as trainer:
            assert trainer.policies["default"]
        return
    version = gymnasium.envs.registration.find_highest_version(None, task) or 0
    env = "ALE/Pong-v5" if task == "Atari" else f"{task}-v{version}"
    arguments = preset(name, env)
    if (needs := arguments["algorithm"].needs).logged or needs.demonstrations:
        arguments["data"] = Dataset(Collector(env, Trainer(SMALL["ppo"], env).agent).collect(episodes=1).episodes)
    elif needs.replayed:
        arguments["algorithm"] = replace(arguments["algorithm"], capacity=1000)
    with Trainer(**arguments | {"envs": 1}) as trainer:
        assert trainer.agent.action_space == gymnasium.make(env).action_space


def test_a_missing_preset_is_named():
    with pytest.raises(PacelineError, match=r"no DQN preset for 'Cartpol-v1'.*'CartPole'"):
        preset("dqn", "Cartpol-v1")
