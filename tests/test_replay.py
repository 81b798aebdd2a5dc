import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from pytest import approx
from toys import LINE, lane

from paceline import DQN, PacelineError, Spaces, Trainer
from paceline.algorithms.transitions import transitions
from paceline.maths.random import as_key
from paceline.replay.priorities import SumTree
from paceline.replay.ring import Replay

KEY = as_key(np.array([3, 4], np.uint32))
SPACES = Spaces(LINE, Discrete(2))


def filled(*lanes, capacity=64, prioritized=False):
    rows = jax.tree.map(lambda *columns: jnp.concatenate(columns, axis=1), *lanes)
    return jax.jit(Replay.add)(Replay.start(SPACES, len(lanes), capacity, prioritized), rows)


@pytest.mark.parametrize(("flag", "expected"), [("truncated", [5, 8, 12, 16]), ("terminated", [5, 6, 8, 8])])
def test_e3_n_step_targets_stay_inside_their_episode(flag, expected):
    replay = filled(lane([1, 2, 4, 8, 100, 100, 100], first=[0, 4], **{flag: [3]}))
    rows = transitions(replay.sample(KEY, 200, 3)[0], 0.5)
    targets = dict(zip(rows.views[0][:, 0].tolist(), (rows.reward + 16 * rows.discount).tolist(), strict=True))
    assert [targets[t] for t in range(4)] == expected


@pytest.mark.parametrize("prioritized", [False, True])
def test_e4_draws_are_consecutive_steps_of_one_copy_after_wrapping(prioritized):
    copies = (lane(np.ones(50), observations=1000 * copy + np.arange(50)) for copy in range(2))
    rows, _ = filled(*copies, capacity=16, prioritized=prioritized).sample(KEY, 500, 3)
    seen, valid = np.asarray(rows.observation[..., 0]), np.asarray(rows.valid)
    assert set(seen[0]) == {1000 * copy + step for copy in range(2) for step in range(42, 50)}
    assert (valid == (seen[0] % 1000 + np.arange(3)[:, None] < 50)).all()
    assert (seen == seen[0] + np.arange(3)[:, None])[valid].all()
    assert (rows.next_observation[..., 0] == seen + 1)[valid].all()


@pytest.mark.parametrize("prioritized", [False, True])
@pytest.mark.parametrize("seed", range(6))
def test_replay_holds_exactly_the_rows_whose_observations_fit(seed, prioritized):
    rng, lanes, expected = np.random.default_rng(seed), [], {}
    for copy in range(3):
        first, length = np.r_[True, rng.random(29) < rng.choice([0.1, 0.5, 0.95])], rng.integers(1, 31)
        slots = np.arange(30) + np.cumsum(first)  # A final observation takes a slot.
        seen = 1000 * copy + slots
        rows = lane(seen + 0.5, observations=seen, first=np.flatnonzero(first))
        lanes.append(rows._replace(valid=jnp.arange(30)[:, None] < length))
        expected |= {seen[t]: seen[t] + 0.5 for t in range(length) if slots[t] > slots[length - 1] + 1 - 8}
    rows, _ = filled(*lanes, capacity=21, prioritized=prioritized).sample(KEY, 8000, 1)
    assert dict(zip(rows.observation[0, :, 0].tolist(), rows.reward[0].tolist(), strict=True)) == expected
    assert (rows.next_observation == rows.observation + 1).all()
    assert np.unique(rows.reward, return_counts=True)[1] == approx([8000 / len(expected)] * len(expected), rel=0.25)


def test_a_row_that_does_not_follow_the_last_keeps_both_observations():
    rows, _ = filled(lane([1, 1, 1], observations=[0, 1, 7])).sample(KEY, 100, 1)
    assert set(zip(rows.observation.ravel().tolist(), rows.next_observation.ravel().tolist(), strict=True)) == {
        (0, 1),
        (1, 2),
        (7, 8),
    }


def test_n3_chances_and_weights_follow_the_priorities():
    replay = filled(lane([0, 0, 0]), prioritized=True).prioritize(jnp.arange(3), jnp.array([1.0, -4, 9]), 0.5)
    rows, index = replay.sample(KEY, 60_000, 1, beta=1.0)
    assert np.bincount(index) / 60_000 == approx([1 / 6, 1 / 3, 1 / 2], abs=0.01)
    assert [rows.weight[index == row][0] for row in range(3)] == approx([1, 1 / 2, 1 / 3], abs=1e-5)
    _, index = replay.add(lane([0], observations=[3], first=[])).sample(KEY, 60_000, 1)
    assert (index == 3).mean() == approx(1 / 3, abs=0.01)


@pytest.mark.parametrize("capacity", [8, 5000])
def test_n4_only_filled_slots_are_drawn_after_many_updates(capacity):
    rng = np.random.default_rng(0)
    errors = (rng.lognormal(0, 6, (100_000, 1)) * (rng.random((100_000, 1)) < 0.7)).astype("f")
    updates = (rng.integers(3, size=(100_000, 1)), errors)
    start = filled(lane([0, 0, 0]), capacity=capacity, prioritized=True)
    replay = jax.lax.scan(lambda replay, update: (replay.prioritize(*update, 0.6), None), start, updates)[0]
    replay = replay.prioritize(jnp.arange(3), jnp.zeros(3), 0.6)
    tree = replay.priorities.tree
    assert tree.draw(jnp.tile(jnp.array([0.0, 1.0]), (len(tree.levels), 1)))[0].tolist() == [0, 2]
    rows, index = replay.sample(KEY, 300, 1)
    assert set(index.tolist()) == {0, 1, 2} and np.isfinite(rows.weight).all()


def test_a_deep_tree_draws_in_proportion():
    leaves, masses = jnp.array([0, 15, 16, 300, 4999]), jnp.array([1.0, 2, 3, 4, 10])
    tree = jax.device_put(SumTree.start(5000)).set(leaves, masses)
    index, mass = tree.draw(jnp.asarray(np.random.default_rng(0).random((len(tree.levels), 50_000))))
    assert [(index == leaf).mean() for leaf in leaves] == approx([0.05, 0.1, 0.15, 0.2, 0.5], abs=0.01)
    assert (mass == masses[jnp.searchsorted(leaves, index)]).all()


def test_a3_images_stay_uint8_and_are_stored_once():
    replay = Replay.start(Spaces(Box(0, 255, (8, 8, 3), np.uint8), Discrete(2)), 2, 1000, False)
    assert replay.observation.dtype == np.uint8
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(replay)) < 1.1 * 1000 * 8 * 8 * 3


def test_a_capacity_that_cannot_work_is_refused():
    with pytest.raises(PacelineError, match=r"GB.*Set capacity to"):
        Replay.start(Spaces(Box(0, 255, (512, 512, 3), np.uint8), Discrete(2)), 1, 100_000_000, False)
    with pytest.raises(PacelineError, match="too small for 4 copies"):
        Trainer(DQN(capacity=8), "CartPole-v1", envs=4)
