"""A user's own network, optimiser, loss and distribution, and the Beta head."""

import json
import runpy
from dataclasses import replace
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from pytest import approx
from toys import LINE, SMALL, TASKS, UNIT, Counter, Masked, same_weights

from paceline import PPO, SAC, Linear, PacelineError, Trainer, evaluate, load
from paceline.cli import main
from paceline.maths import Beta

EXAMPLES = Path(__file__).parent.parent / "examples"


def encoder(space, key):
    return eqx.nn.MLP(space.shape[0], 6, 8, 1, key=key)


@pytest.mark.parametrize("name", SMALL)
def test_own_parts_train_save_load_and_resume_exactly(name):
    own = {"network": encoder, "optimizer": optax.rmsprop, "loss": lambda terms: (terms.loss, {"mine": terms.target})}
    algorithm = replace(SMALL[name], learning_rate=Linear(1e-2, 0, 500), **own)
    whole, first = Trainer(algorithm, TASKS[name], envs=2), Trainer(algorithm, TASKS[name], envs=2, out="run")
    start = whole.agent.weights()
    first.train(64)
    resumed = Trainer.resume("run", **own)
    assert resumed.train(128).losses["mine"] == whole.train(128).losses["mine"]
    assert same_weights(whole.agent, load("run/last", network=encoder))
    key = "network.torso.own.layers.0.weight"
    assert (start[key] != whole.agent.weights()[key]).any()
    with pytest.raises(PacelineError, match=r"your own network, encoder.*network=function"):
        load("run/last")
    with pytest.raises(PacelineError, match="your own rmsprop"):
        Trainer.resume("run", network=encoder)


def test_an_own_network_gets_one_observation_in_its_own_shape():
    space, shapes = Dict(eye=Box(0, 255, (40, 40, 3), np.uint8), more=Tuple([Box(0, 1, (2, 3)), Discrete(4)])), []

    class Looks(eqx.Module):
        def __call__(self, observation):
            shapes.append(jax.tree.map(lambda leaf: str(leaf.dtype) + str(leaf.shape), observation))
            return observation["eye"].max().reshape(1)

    ppo = replace(SMALL["ppo"], network=lambda space, key: Looks(), memory="gru", previous_action=True)
    assert Trainer(ppo, lambda: Masked(space, Discrete(3), "info"), envs=1).train(16).updates == 2
    assert shapes[-1] == {"eye": "float32(40, 40, 3)", "more": ("float32(2, 3)", "float32(4,)")}


def test_optaxs_adam_gives_the_built_in_result_and_sees_layers_apart():
    shapes = []

    def adam(rate):
        inner = optax.adam(rate, eps=1e-5)
        return inner._replace(
            init=lambda weights: (shapes.extend(map(np.shape, jax.tree.leaves(weights))), inner.init(weights))[1]
        )

    ours, theirs = (Trainer(replace(SMALL["ppo"], optimizer=each), "CartPole-v1") for each in (None, adam))
    ours.train(256), theirs.train(256)
    assert (4, 8) in shapes
    for name, array in ours.agent.weights().items():
        assert theirs.agent.weights()[name] == approx(array, abs=1e-5)
    assert "learning_rate" not in Trainer(replace(SMALL["ppo"], optimizer=optax.sgd(0.1)), Counter).train(1).losses


def test_an_own_loss_is_what_is_descended():
    ppo = replace(
        SMALL["ppo"], learning_rate=0.05, loss=lambda terms: -terms.distribution.log_prob(0 * terms.action + 1)
    )
    trainer = Trainer(ppo, Counter, batch_mode="complete_episodes")
    trainer.train(500)
    assert np.exp(trainer.agent.log_prob([[0]], [1])) > 0.99


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"loss": lambda terms: terms.loss[:, None]}, "one number a row"),
        ({"network": lambda space, key: eqx.nn.Lambda(lambda x: x[None])}, "one vector for one observation"),
        ({"network": lambda space, key: lambda x: encoder(space, key)(x)}, "must return an Equinox module"),
        ({"loss": lambda terms: terms.loss.mean()}, "Leave out any mean"),
        ({"network": lambda space: eqx.nn.Identity()}, r"must take \(space, key\)"),
        ({"network": eqx.nn.Identity()}, "Pass a function that makes"),
        ({"network": "os:getcwd"}, "network must be your own function"),
        ({"optimizer": float}, "must return an Optax optimiser"),
        ({"distribution": "beta"}, "Beta needs actions with bounds"),
        ({"memory": "attention", "memory_size": 6}, "multiple of"),
    ],
)
def test_mistakes_are_refused(settings, said):
    with pytest.raises(PacelineError, match=said):
        Trainer(replace(SMALL["ppo"], **settings), lambda: Counter(action_space=LINE)).train(1)


def test_commands_take_own_parts_by_name_and_a_stored_run_cannot_name_one(capsys):
    own = ["--network", "test_own_parts:encoder"]
    assert main(["train", "ppo", "CartPole-v1", "--steps", "1", "--out", "run", "--workers", "1", *own]) == 0
    assert main(["resume", "run", "--steps", "300", "--workers", "0", *own]) == main(["eval", "run/last", *own]) == 0
    config = json.loads(Path("run/config.json").read_text())
    config["algorithm"]["settings"]["network"] = own[1]
    Path("run/config.json").write_text(json.dumps(config))
    assert main(["resume", "run"]) == main(["resume", "run", "--algorithm", "ppo"]) == 2
    assert capsys.readouterr().err.count("network must be your own function") == 2


def test_a_changed_global_reaches_an_equal_algorithm():
    ppo = replace(SMALL["ppo"], loss=lambda terms: (terms.loss, {"weight": weight}))
    for weight in (1.0, 2.0):
        assert Trainer(ppo, Counter).train(1).losses["weight"] == weight


def test_the_autoregressive_example():
    example = runpy.run_path(str(EXAMPLES / "autoregressive.py"))
    agent, matched, firsts = example["main"]()
    assert matched > 0.95 and min(firsts) > 50
    agent.save("policy")
    assert evaluate(load("policy", distribution=example["ChainedHead"]), example["Matching"]).return_mean == 1
    with pytest.raises(PacelineError, match=r"Chained needs a method masked\(allowed\)"):
        Trainer(PPO(distribution=example["ChainedHead"]), lambda: Masked(UNIT, agent.action_space, "info")).train(1)


def test_the_curriculum_example(capsys):
    runpy.run_path(str(EXAMPLES / "curriculum.py"), run_name="__main__")
    assert [line.split()[1] for line in capsys.readouterr().out.splitlines()] == ["2", "4", "8", "16", "32"]


@pytest.mark.parametrize(("alpha", "beta"), [(1, 1), (2, 3), (1, 30), (400, 150)])
def test_beta_samples_densities_and_entropy(alpha, beta):
    from scipy import stats

    reference, ours = (
        stats.beta(alpha, beta, -1, 2),
        Beta(jnp.full((20_000, 1), alpha, "f"), jnp.full((20_000, 1), beta, "f")),
    )
    samples = ours.sample(np.random.default_rng(0).uniform(1e-7, 1, (20_000, ours.noise_size)).astype("f"))
    assert stats.kstest(samples[:, 0], reference.cdf).pvalue > 0.001
    assert np.array(ours.log_prob(samples)[:50]) == approx(reference.logpdf(samples[:50, 0]), abs=2e-3)
    assert (
        ours.entropy()[0] == approx(reference.entropy(), abs=2e-3) and np.isfinite(ours.log_prob(0 * samples + 1)).all()
    )
    assert ours.mode()[0, 0] == approx(2 * (alpha - 1) / (alpha + beta - 2) - 1 if alpha + beta > 2 else 0)


class Aim(Counter):
    def step(self, action):
        miss = np.abs(action["far"] - [7.5, -1]).sum() + (action.get("pick", 4) != 4)
        return np.zeros(1, "f"), -float(miss), True, False, {}


@pytest.mark.parametrize(
    ("algorithm", "other", "steps"),
    [
        (PPO(distribution="beta", learning_rate=3e-3, hidden=(16,), rollout=32), {"pick": Discrete(3, start=3)}, 8_000),
        (SAC(hidden=(32,), batch=64, warmup=100, learning_rate=5e-3, temperature=0.1), {"also": UNIT}, 1_500),
    ],
)
def test_nested_continuous_actions_are_learned_in_their_own_bounds(algorithm, other, steps):
    space = Dict(far=Box(np.array([0.0, -3]), np.array([10.0, 0]), dtype=np.float64), **other)
    trainer = Trainer(algorithm, lambda: Aim(action_space=space))
    trainer.train(steps)
    assert space.contains(action := trainer.agent.act([0])) and action["far"] == approx([7.5, -1], abs=0.3)
    assert action.get("pick", 4) == 4
