"""The rows and the update are not tied to one kind of loop: memory, turns and compiled environments fit them."""

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Discrete
from pytest import approx
from toys import LINE, SMALL, Clocked, counters

from paceline import PPO, Spaces, Trajectory
from paceline.collect.sampler import Sampler
from paceline.data.recorder import Recorder
from paceline.data.trajectory import arrange, to_trajectory
from paceline.envs.copies import Copies
from paceline.envs.source import EnvSource
from paceline.maths import noise
from paceline.maths.random import as_key
from paceline.policy.acting import PolicyActor, where_lanes
from paceline.train.update import begin, learn


def test_m1_a_turn_closes_at_the_same_agents_next_observation():
    spaces, a, b = Spaces(LINE, Discrete(2)), [0], [1]
    recorder = Recorder(spaces, 2)
    recorder.started(0, [10])
    recorder.acted(a, 0, 0, 0)
    recorder.started(1, [20])
    recorder.acted(b, 1, 1, 0)
    assert recorder.observed(a, [2], [[11]], [False], [False]) == []
    recorder.acted(a, 1, 1, 0)
    early = recorder.take().rows  # A round may end here, with both agents' rows open.
    assert recorder.observed(a + b, [1, -1], [[12], [21]], [True, True], [False, False]) == [0, 1]
    late, returns, _ = recorder.take()
    rows = to_trajectory(*arrange(np.concatenate([early, late]), 2, 1), spaces)
    assert returns == [3, -1] and rows.valid.T.tolist() == [[True, True], [True, False]]
    assert rows.reward.T[rows.valid.T].tolist() == [2, 1, -1]
    assert rows.next_observation[..., 0].T[rows.valid.T].tolist() == [11, 12, 21]
    assert rows.terminated.T[rows.valid.T].tolist() == [False, True, True]


def test_e5_unrolling_a_trajectory_gives_the_carries_that_acting_had():
    copies = Copies(EnvSource(counters(3, 5)), 2, keep_infos=False)
    copies.spaces = Spaces(LINE, Discrete(8))
    policy = Clocked().init(copies.spaces, None)
    sampler, carry = Sampler(copies, PolicyActor(policy, 2, explore=True), "truncate_episodes"), policy.initial_carry(2)

    def step(carry, row):
        distribution, carry = policy.step(row.observation, where_lanes(row.first, policy.initial_carry(2), carry))
        return carry, distribution.mode()

    for _ in range(3):
        rows = to_trajectory(*arrange(sampler.sample(8).rows, 2, 4), copies.spaces)
        carry, actions = jax.lax.scan(step, carry, rows)
        assert (actions == rows.action).all() and (actions == rows.observation[..., 0]).all()


def test_a_compiled_environment_scans_the_same_update():
    """Two-step episodes that pay the action, cut by a time limit."""
    spaces, lanes = Spaces(LINE, Discrete(2)), 8

    def run(algorithm):
        def one_round(learned, number):
            def step(t, draws):
                distribution, _ = algorithm.policy(learned.algorithm).step(t[:, None], None)
                action, never = distribution.sample(draws[:, : distribution.noise_size]), jnp.zeros(lanes, bool)
                row = Trajectory(t[:, None], action, action * 1.0, t[:, None] + 1, t == 0, never, t == 1, ~never)
                return (t + 1) % 2, row

            draws = noise(as_key(jnp.stack([number, number]).astype(jnp.uint32)), (16, lanes, 3))
            rows = jax.lax.scan(step, jnp.zeros(lanes), draws)[1]
            return learn(algorithm, learned, rows, 1000.0 * number, 32)[0], rows.reward.mean()

        return jax.lax.scan(one_round, begin(algorithm, spaces, lanes, 0), jnp.arange(40))[1]

    for algorithm in (PPO(hidden=(8,), learning_rate=1e-2), SMALL["dqn"]):
        rewards = run(algorithm)
        assert rewards[0] == approx(0.5, abs=0.15) and rewards[-1] > 0.9
