import copy
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Text, Tuple
from toys import LINE, SMALL, UNIT, Constant, Counter, Keep, Sampled, same_weights

from paceline import Collector, PacelineError, Spaces, Trainer, evaluate, load
from paceline.networks.features import Inputs

NESTED = Dict({"z": Tuple([Discrete(3, start=10), MultiBinary(2)]), "a": Box(0, 255, (3, 3, 1), np.uint8), "x": LINE})
MIXED = Tuple([Dict({"move": Box(0, 5, (2,), np.float64), "tool": MultiDiscrete([2, 3], start=[5, -1])}), Discrete(2)])


@pytest.mark.parametrize(
    ("name", "observations", "actions"),
    [
        ("ppo", NESTED, MIXED),
        ("ppo", MultiDiscrete([[2, 3], [4, 2]]), MultiBinary((2, 2))),
        ("ppo", Box(-5, 5, (), np.float64), Box(-2, 3, (2,), np.int16)),
        ("ppo", Box(-5, 5, (2, 2), np.int32), Box(np.float32([0, -np.inf, 1]), np.float32([np.inf, np.inf, 1]))),
        ("ppo", Box(0, 1, (2,), bool), Box(-1, 1, (), np.float32)),
        ("dqn", NESTED, Discrete(3, start=-1)),
        ("dqn", Discrete(3, start=10), Discrete(1, dtype=np.int8)),
        ("sac", NESTED, Box(0.1, 0.7, (2, 2), np.float64)),
    ],
)
def test_any_space_trains_saves_loads_and_resumes(name, observations, actions):
    def make():
        return Sampled(copy.deepcopy(observations), actions)

    whole = Trainer(SMALL[name], make, envs=2, callbacks=Keep(), loggers=[])
    whole.train(128)
    Trainer(SMALL[name], make, envs=2, out="run", callbacks=Keep(), loggers=[]).train(64)
    Trainer.resume("run", make, callbacks=Keep()).train(128)
    agent = load("run/last")
    assert same_weights(agent, whole.agent) and (agent.observation_space, agent.action_space) == (observations, actions)
    assert all(actions.contains(agent.act(observations.sample(), explore)) for explore in (False, True))
    episode = Collector(make, agent, explore=True).collect(episodes=1).episodes[0]
    assert agent.log_prob(episode.observations[:-1], episode.actions) == pytest.approx(episode.log_probs, abs=1e-2)


@pytest.mark.parametrize("env", ["FrozenLake-v1", "Blackjack-v1", "LunarLander-v3", "Hopper-v5"])
def test_gymnasiums_own_tasks_train(env):
    trainer = Trainer(SMALL["ppo"], env, envs=2, loggers=[])
    assert trainer.train(64).steps == 64 and evaluate(trainer.agent, episodes=2).episodes == 2


@pytest.mark.parametrize(
    ("name", "actions", "values"),
    [
        ("ppo", Discrete(3, start=-1), {(-1,), (0,), (1,)}),
        ("dqn", Discrete(3, start=-1), {(-1,), (0,), (1,)}),
        ("ppo", MultiDiscrete([2, 3], start=[5, -1]), {(a, b) for a in (5, 6) for b in (-1, 0, 1)}),
    ],
)
def test_a1_exploring_reaches_every_action_and_no_other(name, actions, values):
    env = Sampled(Discrete(3, start=10), actions)
    Trainer(SMALL[name], env, loggers=[]).train(160)
    assert {tuple(np.ravel(action)) for action in env.actions} == values


def test_a1_choices_are_one_hot_from_their_start():
    assert Inputs(Spaces(Discrete(3, start=10), UNIT)).encode(jnp.array([12])).vector.tolist() == [[0, 0, 1]]


def test_a2_unit_actions_are_scaled_in_each_dimension():
    actions = Spaces(LINE, Box(np.float32([0, -10]), np.float32([1, 30]))).actions
    unit = np.float32([[-1, -1], [0, 0], [1, 0.5], [7, -7]])
    scaled, kept = actions.from_policy(unit)
    assert scaled.tolist() == [[0, -10], [0.5, 10], [1, 20], [1, -10]] and np.array_equal(kept, unit)
    assert np.array_equal(actions.to_unit(scaled[:3]), unit[:3])


def test_the_warm_up_is_uniform_and_says_so():
    keep = Keep()
    sac = replace(SMALL["sac"], warmup=4000, rollout=4000)
    Trainer(sac, lambda: Counter(action_space=Box(0, 8, (1,))), callbacks=keep, loggers=[]).train(1)
    assert np.histogram(keep.batches[0]["action"], 4, (0, 8))[0] == pytest.approx([1000] * 4, rel=0.1)
    assert np.exp(keep.batches[0]["log_prob"]) == pytest.approx(1 / 8)


def test_a3_a_whole_first_reward_does_not_round_the_second():
    assert Collector(lambda: Counter([0, 0.5, np.float32(2), np.array([3])]), Constant()).collect(steps=4).batch[
        "reward"
    ].tolist() == [0, 0.5, 2, 3]


@pytest.mark.parametrize("space", [Text(5), Sequence(Discrete(2)), Dict({"words": Text(5)}), Dict({}), Box(0, 1, (0,))])
def test_an_unsupported_space_is_refused_by_name(space):
    with pytest.raises(PacelineError, match=r"observation.* space .*(Text|Sequence|Dict|Box).* is not supported"):
        Trainer(SMALL["ppo"], lambda: Sampled(space, Discrete(2)))


@pytest.mark.parametrize(
    ("space", "value", "message"),
    [
        (Box(0, 1, (4,)), np.zeros(1, np.float32), r"shape \(1,\), but its space Box.* has shape \(4,\)"),
        (Box(0, 1, (4,)), 0.0, r"shape \(\)"),
        (Box(0, 1, (2,)), [0, [1, 2]], "holds numbers"),
        (Box(0, 1, (2,)), np.float32([0, np.nan]), r"observation\[1\] is NaN"),
        (Box(0, 1, (2,), np.float64), np.array([1e39, 0]), "beyond float32"),
        (Box(0, 255, (2,), np.uint8), np.array([0.5, 0]), "holds 0.5"),
        (Box(0, 255, (2,), np.uint8), np.array([300, 0]), "holds 300"),
        (Discrete(3), 3, "holds 3"),
        (MultiBinary(2), [0, 2], "holds 2"),
        (Dict({"x": LINE}), {"y": [0]}, r"has the parts \['y'\]"),
        (Dict({"x": LINE}), {"x": [np.inf]}, r"observation\['x'\]\[0\] is infinite"),
        (Tuple([LINE, LINE]), ([0],), "has the parts"),
    ],
)
@pytest.mark.parametrize("method", ["reset", "step"])
def test_a7_an_observation_that_does_not_fit_is_never_broadcast_or_cast(space, value, message, method):
    env = Sampled(space, Discrete(2))
    setattr(env, method, lambda *_, **__: (value, {}) if method == "reset" else (value, 0, False, False, {}))
    with pytest.raises(PacelineError, match=f"copy 0, at .*{message}"):
        Collector(env, Constant()).collect(steps=1)


def test_a_scripted_agents_wrong_action_is_named():
    with pytest.raises(PacelineError, match=r"copy 0, the action holds 2.*Constant.act"):
        evaluate(Constant(2), Counter, 1)
