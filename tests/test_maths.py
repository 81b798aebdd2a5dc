import math
from statistics import NormalDist

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from pytest import approx
from toys import column, lane

from paceline import PPO, Exponential, Linear, PacelineError, Piecewise
from paceline.algorithms.optimizer import Adam
from paceline.maths import (
    Categorical,
    Gaussian,
    Greedy,
    Mixture,
    Moments,
    Schedule,
    SquashedGaussian,
    gae,
    n_step_return,
    noise,
    standardize,
    vtrace,
)
from paceline.maths.random import as_key, shuffles
from paceline.maths.returns import RewardScale

KEY = as_key(np.array([1, 2], np.uint32))


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"truncated": [1]}, [3.5, 2.5]),
        ({"terminated": [1]}, [0.26, -2]),
        ({"terminated": [1], "truncated": [1]}, [0.26, -2]),
        ({}, [3.5, 2.5]),  # Given up without a flag: the next row is still another episode's.
    ],
)
def test_e1_advantages_bootstrap_from_the_final_observation_unless_terminated(flags, expected):
    rows = lane([1, 1, 7], first=[0, 2], **flags)
    assert gae(rows, column([2, 3, 100]), column([3, 5, 100]), 0.9, 0.8)[:2, 0] == approx(expected, abs=1e-6)


@pytest.mark.parametrize("seed", range(5))
def test_advantages_equal_the_papers_direct_sum(seed):
    rng = np.random.default_rng(seed)
    reward, value, next_value = rng.normal(size=(3, 12))
    ends = np.flatnonzero(rng.random(12) < 0.3)
    rows = lane(reward, terminated=ends[::2], truncated=ends[1::2], first=[0, *(ends + 1)])
    rows = rows._replace(valid=column(np.arange(12) < 10, bool))
    delta = reward + 0.9 * np.where(np.isin(np.arange(12), ends[::2]), 0, next_value) - value
    last = [min([9, *ends[ends >= t]]) for t in range(10)]
    expected = [sum(0.72 ** (k - t) * delta[k] for k in range(t, last[t] + 1)) for t in range(10)]
    assert gae(rows, column(value), column(next_value), 0.9, 0.8)[:10, 0] == approx(expected, abs=1e-5)


def test_n_step_return_stops_at_a_time_limit_and_still_bootstraps():
    reward, discount, last = n_step_return(lane([1, 2, 100], truncated=[1], first=[0, 2]), 0.5)
    assert (reward[0], discount[0], last[0]) == (2, 0.25, 1)


def test_rewards_are_scaled_by_the_deviation_of_the_return_across_rounds():
    scale, _ = RewardScale.start(1).apply(lane([1, 2]), 0.5)
    _, scaled = scale.apply(lane([4, 8], first=[1]), 0.5)
    assert scaled.reward[:, 0] == approx(np.array([4, 8]) / np.std([1, 2.5, 5.25, 8]))


def test_n2_squashed_density_is_finite_far_out_and_on_a_bound():
    def density(mean):
        return SquashedGaussian(mean, jnp.zeros((1, 1))).sample_with_log_prob(jnp.full((1, 1), 0.5))[1][0]

    far = jnp.full((1, 1), 20.0)
    assert density(far) == approx(37.695, abs=1e-3)
    assert jax.grad(density)(far) == approx(2)
    for bound in (-1.0, 1.0):
        on_bound = jax.value_and_grad(lambda m, a: SquashedGaussian(m, 0 * m).log_prob(a)[0])(far, 0 * far + bound)
        assert np.isfinite(on_bound[0]) and np.isfinite(on_bound[1])


def test_squashed_density_integrates_to_one():
    actions = jnp.linspace(-0.9999, 0.9999, 20_001)[:, None]
    density = jnp.exp(SquashedGaussian(0 * actions + 0.3, 0 * actions - 0.5).log_prob(actions))
    assert np.trapezoid(density, actions[:, 0]) == approx(1, abs=1e-3)


def test_a_clipped_gaussian_puts_each_tail_on_its_bound():
    normal, taken = NormalDist(0.5, 2), jnp.array([[-3.0], [0.2], [1.0]])
    gaussian = Gaussian(jnp.full((3, 1), 0.5), math.log(2), -1, 1)
    assert np.exp(gaussian.log_prob_taken(taken)) == approx([normal.cdf(-1), normal.pdf(0.2), 1 - normal.cdf(1)])
    assert np.exp(gaussian.log_prob(taken)) == approx([normal.pdf(x) for x in (-3, 0.2, 1)], rel=1e-5)
    assert gaussian.entropy()[0] == approx(0.5 * math.log(2 * math.pi * math.e * 4))
    far = Gaussian(jnp.zeros((1, 1)), math.log(0.05), -1, 1).log_prob_taken(jnp.ones((1, 1)))
    assert far[0] == approx(math.log(math.erfc(20 / math.sqrt(2)) / 2), abs=1e-3)


def test_impossible_choices_have_no_probability_and_finite_gradients():
    logits = jnp.array([[1, -np.inf, 2]])
    assert np.exp([Categorical(logits).log_prob(jnp.array([a]))[0] for a in range(3)]) == approx(
        [0.2689, 0, 0.7311], abs=1e-4
    )
    entropy, gradient = jax.value_and_grad(lambda x: Categorical(x).entropy()[0])(logits)
    assert entropy == approx(0.5822, abs=1e-4) and np.isfinite(gradient).all()


def test_samples_follow_their_distributions():
    count = 40_000

    def draw(distribution):
        return np.asarray(distribution.sample(noise(KEY, (count, distribution.noise_size))))

    categorical = Categorical(jnp.log(jnp.tile(jnp.array([0.2, 0, 0.8]), (count, 1))))
    assert np.bincount(draw(categorical)) / count == approx([0.2, 0, 0.8], abs=0.01)
    normal = draw(Gaussian(jnp.full((count, 1), 3.0), math.log(2)))
    assert (normal.mean(), normal.std()) == approx((3, 2), abs=0.04)
    mixture = Mixture(Greedy(categorical.logits), Categorical(jnp.zeros((count, 3))), jnp.array(0.3))
    assert np.bincount(draw(mixture)) / count == approx([0.1, 0.1, 0.8], abs=0.01)
    assert np.exp(mixture.log_prob_taken(jnp.arange(count) % 3)[:3]) == approx([0.1, 0.1, 0.8])


@pytest.mark.parametrize("constant", [7, 10_000.1])
@pytest.mark.parametrize("rows", [1, 8, 1000])
def test_n6_moments_stay_exact_in_float32(constant, rows):
    values = jnp.array([[constant, 10_000 + 2 * (i % 2)] for i in range(1000)], jnp.float32)
    moments, update = Moments.start(2), jax.jit(Moments.update)
    for batch in np.split(np.asarray(values), 1000 // rows):
        moments = update(moments, batch, np.ones(rows, bool))
    assert moments.normalize(values)[:, 0].tolist() == [0] * 1000
    assert (moments.mean[1], moments.variance[1]) == approx((10_001, 1), abs=0.01)


def test_padding_counts_in_no_reduction():
    values, valid = jnp.array([1e9, 1, 3, 1e9]), jnp.array([False, True, True, False])
    assert standardize(values, valid)[1:3] == approx([-1, 1])
    assert [each.item() for each in Moments.start(1).update(values[:, None], valid)] == [2, 2, 1]


def test_shuffles_are_even_and_put_padding_last():
    orders = np.asarray(shuffles(KEY, jnp.array([True, False, True, True, False]), 6000))
    assert (np.sort(orders[:, :3]) == [0, 2, 3]).all()
    assert np.unique(orders[:, :3], axis=0, return_counts=True)[1] == approx([1000] * 6, rel=0.12)


@pytest.mark.parametrize(
    ("schedule", "values"),
    [
        (Linear(1, 0.1, 1000), [1, 0.55, 0.1, 0.1]),
        (Exponential(1, 0.01, 1000), [1, 0.1, 0.01, 0.01]),
        (Piecewise([(100, 2), (600, 7), (1000, 0)]), [2, 6, 0, 0]),
    ],
)
def test_schedules_hold_their_last_value_and_survive_being_written_as_text(schedule, values):
    assert [schedule(steps) for steps in (0, 500, 1000, 5000)] == approx(values)
    assert [jax.jit(schedule.__call__)(float(steps)) for steps in (0, 500, 1000, 5000)] == approx(values)
    assert Schedule.parse(str(schedule)) == schedule == PPO(learning_rate=str(schedule).lower()).learning_rate


@pytest.mark.parametrize(
    "make",
    [lambda: Linear(1, 0, 0), lambda: Exponential(1, 0, 5), lambda: Piecewise([(5, 1), (5, 2)]), lambda: Piecewise([])],
)
def test_impossible_schedules_are_refused(make):
    with pytest.raises(PacelineError):
        make()


def test_adam_equals_optax():
    rng = np.random.default_rng(0)
    ours = theirs = (rng.normal(size=5).astype("f"), rng.normal(size=2).astype("f"))
    adam, reference = Adam(0.1, 1.5, 1e-3), optax.chain(optax.clip_by_global_norm(1.5), optax.adam(0.1, eps=1e-3))
    state, reference_state = adam.init(ours), reference.init(theirs)
    for scale in (1, 1e-3, 10, 0, 0.3):
        gradients = (scale * jnp.asarray(rng.normal(size=5), "f"), scale * jnp.asarray(rng.normal(size=2), "f"))
        ours, state = adam.step(ours, gradients, state, 0)
        change, reference_state = reference.update(gradients, reference_state)
        theirs = optax.apply_updates(theirs, change)
        assert np.concatenate(ours) == approx(np.concatenate(theirs), abs=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_vtrace_equals_the_papers_direct_sum(seed):
    rng, gamma, decay, rho_bar, c_bar = np.random.default_rng(seed), 0.9, [1, 1, 0.7][seed], 1.3, 0.9
    rewards, values, finals = rng.normal(size=(3, 9))
    ratios, ends = rng.uniform(0.2, 2, 9), {2: 0.0, 5: finals[5], 8: finals[8]}  # Terminated, truncated and cut.
    later = np.array([ends[t] if t in ends else values[t + 1] for t in range(9)])
    rho, c = np.minimum(rho_bar, ratios), decay * np.minimum(c_bar, ratios)
    deltas = rho * (rewards + gamma * later - values)
    last = [min(end for end in ends if end >= s) for s in range(9)]
    targets = [
        values[s] + sum(gamma ** (t - s) * c[s:t].prod() * deltas[t] for t in range(s, last[s] + 1)) for s in range(9)
    ]
    ahead = np.array([later[t] if t in ends else decay * targets[t + 1] + (1 - decay) * later[t] for t in range(9)])
    rows = lane(rewards, terminated=[2], truncated=[5], first=[0, 3, 6])
    given = map(column, (values, np.where(np.arange(9) == 2, 100, later), ratios))
    advantages, found = vtrace(rows, *given, gamma, decay, rho_bar, c_bar)
    assert np.ravel(found) == approx(targets, abs=1e-5)
    assert np.ravel(advantages) == approx(rho * (rewards + gamma * ahead - values), abs=1e-5)
