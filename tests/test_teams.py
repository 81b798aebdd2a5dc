"""MAPPO, QMIX and VDN."""

import runpy
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from games import Brawl, Listed, Shifts, Turns, at
from gymnasium.spaces import Discrete
from toys import LINE, Counter

from paceline import MAPPO, PPO, QMIX, VDN, PacelineError, Spaces, Trainer, Trajectory, evaluate, load
from paceline.algorithms.qmix import Mixer
from paceline.data.spaces import Team
from paceline.networks.packed import Packed

TEAM = {"hidden": (8,), "rollout": 8, "batch": 8, "warmup": 40, "capacity": 150, "target_sync_updates": 7}
MEMORY = {"memory": "gru", "memory_size": 4, "sequence": 3}
QUIET = {"envs": 2, "loggers": []}
KEY = jax.random.key(0)


def learned(trainer):
    learning = trainer._progress.learning.members["default"].learning
    return jax.tree.unflatten(learning.structure, learning.leaves)


def given_to(algorithm, game, steps, monkeypatch):
    def keep(self, fresh, steps):
        self.owed = 0
        seen.append(fresh)

    trainer, seen = Trainer(algorithm, game, envs=1, loggers=[]), []
    monkeypatch.setattr("paceline.train.learning.Learning._call", keep)
    trainer.train(steps)
    return seen


def test_a_teams_rows_have_leavers_and_joiners_even_across_rounds(monkeypatch):
    game = partial(Shifts, {"a": (0, 2), "b": (0, 3), "c": (2, 4)}, {"a": 1, "b": 10, "c": 100}, truncates="b")
    first, second = given_to(QMIX(**TEAM | {"rollout": 2}), game, 4, monkeypatch)
    rows = jax.tree.map(lambda *halves: np.concatenate(halves)[:, 0].tolist(), first, second)
    assert rows.reward == [11, 11, 110, 100] and rows.first == [1, 0, 0, 0]
    assert rows.observation["status"] == [[2, 2, 0], [1, 1, 0], [0, 1, 2], [0, 0, 1]]
    # A time limit is no end to b's value, so it still counts once it has left.
    assert rows.next_observation["status"] == [[1, 1, 0], [0, 1, 2], [0, 1, 1], [0, 0, 0]]
    assert rows.next_observation["agents"][1] == [[0], [2], [2]] == rows.observation["agents"][2]
    assert rows.next_observation["state"][1] == [0, 2, 2] == rows.observation["state"][2]
    assert (rows.terminated, rows.truncated) == ([0, 0, 0, 1], [0, 0, 1, 0])


@pytest.mark.parametrize("spaced", [False, True])
def test_rows_have_the_games_own_state_at_each_agents_own_observations(spaced, monkeypatch):
    class Stated(Turns):
        def state(self):
            return at(self.t / 2)

    Stated.state_space = LINE if spaced else None
    (rows,) = given_to(MAPPO(rollout=3), Stated, 3, monkeypatch)
    assert rows.state[..., 0].T[rows.valid.T].tolist() == [0, 1, 0.5]
    assert rows.next_state[..., 0].T[rows.valid.T].tolist() == [1, 1.5, 1.5]


@pytest.mark.parametrize(("double", "later"), [(True, 10 + 30), (False, 20 + 30)])
def test_vdns_loss_by_hand(double, later, float32_products):
    vdn = VDN(hidden=(), dueling=False, double=double, gamma=0.5, n_step=1)
    state = vdn.init(Spaces(Discrete(3), Discrete(2), team=Team(3, 0)), KEY)

    def table(values):
        named = {"mlp.weights.0": np.array(values), "mlp.biases.0": np.zeros(2)}
        return Packed.from_named(state.policy.network.packing, named)

    online, target = table([[1, 2], [4, 3], [5, 6]]), table([[70, 70], [10, 20], [25, 30]])
    state = state._replace(policy=replace(state.policy, network=online), targets=(target, state.targets[1]))

    def seen(agents, status):
        return {"agents": jnp.array([[agents]]), "status": jnp.array([[status]]), "state": jnp.zeros((1, 1, 0))}

    no, yes = jnp.zeros((1, 1), bool), jnp.ones((1, 1), bool)
    # The first agent leaves and the third joins.
    now, after = seen([0, 1, 0], [1, 1, 0]), seen([0, 1, 2], [0, 1, 2])
    rows = Trajectory(now, jnp.array([[[1, 1, 0]]]), jnp.array([[3.0]]), after, no, no, no, yes)
    _, losses, errors = vdn.update(state, {"replayed": rows}, 0.0, KEY)
    assert errors.item() == (2 + 3) - (3 + 0.5 * later) and losses["td"] == abs(errors.item()) - 0.5
    assert vdn.update(state, {"replayed": rows._replace(terminated=yes)}, 0.0, KEY)[2].item() == 5 - 3


def test_the_mixer_by_hand_and_that_it_rises_with_every_agents_value(float32_products):
    rng = np.random.default_rng(0)
    mixer = Packed.of(Mixer(Team(2, 1), 1, (), rng))
    weights = {"first": [[-2, 3]], "first_bias": [[-12]], "second": [[-4]], "second_bias": [[1]]}
    named = {name: np.zeros_like(array) for name, array in mixer.named().items()}
    named |= {f"{name}.weights.0": weight for name, weight in weights.items()} | {"second_bias.weights.1": [[5]]}
    mixed = Packed.from_named(mixer.packing, named).module(jnp.array([[1.0, 4.0], [1.0, 3.0]]), jnp.ones((2, 1)))
    assert mixed.tolist() == pytest.approx([4 * (2 + 12 - 12) + 5, 4 * np.expm1(2 + 9 - 12) + 5])
    mixer, states = Mixer(Team(3, 4), 8, (8,), rng), rng.normal(size=(200, 4))
    assert (jax.grad(lambda values: mixer(values, states).sum())(5 * rng.normal(size=(200, 3))) >= 0).all()


@pytest.mark.parametrize(("algorithm", "expected"), [(QMIX, 8), (VDN, 7)])
def test_the_two_step_game(algorithm, expected):
    example = runpy.run_path(str(Path(__file__).parent.parent / "examples/two_step.py"))
    assert example["train"](algorithm) == expected


@pytest.mark.parametrize(("truncates", "expected"), [("", 2), ("ab", 4)])
def test_a_team_bootstraps_at_a_time_limit_and_not_at_an_end(truncates, expected):
    class Still(Shifts):
        def step(self, actions):
            return dict.fromkeys("ab", at(0)), *super().step(actions)[1:]

    vdn = VDN(**TEAM, gamma=0.5, learning_rate=0.02, updates_per_step=1)
    trainer = Trainer(vdn, partial(Still, {"a": (0, 1), "b": (0, 1)}, truncates=truncates), **QUIET)
    assert trainer.train(500).losses["q"] == pytest.approx(expected, abs=0.05)


def test_mappos_critic_knows_what_only_the_state_tells():
    class Hidden(Shifts):
        def reset(self, seed=None, options=None):
            self.pay = dict.fromkeys("ab", int(np.random.default_rng(seed).choice([-1, 1])))
            return super().reset()

        def state(self):
            return at(self.pay["a"])

    settings = {"hidden": (8,), "rollout": 16, "learning_rate": 0.02, "normalize_rewards": False}
    game = partial(Hidden, {"a": (0, 1), "b": (0, 1)})
    errors = [Trainer(kind(**settings), game, **QUIET).train(320).losses["value"] for kind in (MAPPO, PPO)]
    assert errors[0] < 0.01 and errors[1] > 0.8


@pytest.mark.parametrize(
    ("algorithm", "game"),
    [
        (MAPPO(hidden=(8,), rollout=8, minibatch=16, epochs=2, agent_id=True, **MEMORY), Brawl),
        (QMIX(**TEAM, **MEMORY, burn_in=2, prioritized=True), partial(Brawl, together=True)),
        (VDN(**TEAM, preprocess="normalize frame_stack(2)", agent_id=True), partial(Brawl, "observation", True)),
    ],
    ids=["mappo", "qmix", "vdn"],
)
def test_a_team_with_masks_and_memory_resumes_exactly_on_workers_and_acts_without_the_state(algorithm, game, caplog):
    whole = Trainer(algorithm, game, **QUIET)
    assert np.isfinite(list(whole.train(128).losses.values())).all()
    Trainer(algorithm, game, out="run", **QUIET).train(64)
    with Trainer.resume("run", game, workers=1) as parts:
        parts.train(128)
    assert jax.tree.all(jax.tree.map(np.array_equal, learned(parts), learned(whole))) and not caplog.records
    assert evaluate(load("run/last"), game, 3) == evaluate(whole.agent, game, 3)


def test_replay_holds_the_memory_that_each_of_a_teams_agents_acted_with():
    game = partial(Shifts, {"a": (0, 3), "b": (1, 3)})
    trainer = Trainer(VDN(**TEAM, **MEMORY, burn_in=0), game, envs=1, loggers=[])
    trainer.train(8)
    policy, (stored,) = trainer.agent.policy, jax.tree.leaves(learned(trainer).replay.carry)
    after = [jax.tree.leaves(policy.step(at(t)[None], policy.initial_carry(1))[1])[0][0] for t in (0, 1)]
    for start in (0, 3):
        assert not stored[start, 0].any() and not stored[start + 1, 0, 1].any()
        assert np.array([stored[start + 1, 0, 0], stored[start + 2, 0, 1]]) == pytest.approx(np.array(after), abs=1e-3)


def test_games_that_a_team_algorithm_cannot_learn_are_refused():
    waits = partial(Listed, [{"a": 0, "b": 0}, ({"a": 1}, {}, {}, {}), ({}, {}, {"__all__": True}, {})])
    for algorithm, game, message in [
        (QMIX(), Turns, "act together, not in turns"),
        (VDN(), waits, "all act at every step"),
        (QMIX(), partial(Shifts, spaces=dict.fromkeys("ab", LINE)), "QMIX needs Discrete actions"),
        (MAPPO(), Counter, "MAPPO is for a game of several agents"),
    ]:
        with pytest.raises(PacelineError, match=message):
            Trainer(algorithm, game, **QUIET).train(1)
