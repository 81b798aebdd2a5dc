"""Each algorithm's loss on a tiny batch, against a value that is worked out here with plain Python and NumPy."""

import math
from dataclasses import replace
from statistics import NormalDist

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from pytest import approx
from toys import LINE, UNIT, column, lane

import paceline as pl
from paceline import Spaces
from paceline.maths import noise
from paceline.maths.continuous import dirichlet
from paceline.maths.quantiles import lowest, project, quantile_loss
from paceline.maths.random import as_key
from paceline.networks.packed import Packed

pytestmark = pytest.mark.usefixtures("float32_products")
KEY, TWO = as_key(np.array([5, 6], np.uint32)), Spaces(LINE, Discrete(2))
PLAIN = {"hidden": (), "gamma": 0.5}
RAW = PLAIN | {"normalize_observations": False, "normalize_advantages": False}


def filled(network, **values):
    """All zeros, but for the arrays whose names end in these, with _ for a dot."""
    named = {name: np.zeros(shape, np.float32) for name, shape in network.packing.shapes}
    for ending, value in values.items():
        (name,) = (name for name in named if name.replace(".", "_").endswith(ending))
        named[name] += np.reshape(value, named[name].shape)
    return jax.device_put(Packed.from_named(network.packing, named))


def acting_with(state, **values):
    return state._replace(policy=replace(state.policy, network=filled(state.policy.network, **values)))


def updated(algorithm, state, **streams):
    return jax.jit(algorithm.update)(state, streams, np.float32(0), KEY)


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum()


def huber(error):
    return error**2 / 2 if abs(error) < 1 else abs(error) - 0.5


def pinball(quantiles, fractions, targets):
    pairs = [(y - x, tau) for x, tau in zip(quantiles, fractions, strict=True) for y in targets]
    return sum(abs(tau - (error < 0)) * huber(error) for error, tau in pairs) / len(targets)


# Two steps and a time limit. The policy takes action 1 with chance 0.75, and a state is worth 2 + its number.
FRESH, LOG_PROBS = lane([1, 3], actions=column([1, 0], np.int32), truncated=[1]), np.log([0.75, 0.25])
DELTAS = np.array([1 + 0.5 * 3 - 2, 3 + 0.5 * 4 - 3])


def on_policy_state(algorithm):
    state = acting_with(algorithm.init(TWO, KEY), biases_0=[0, math.log(3)])
    return state._replace(critic=state.critic and filled(state.critic, weights_0=1, biases_0=2))


@pytest.mark.parametrize(
    ("algorithm", "advantages", "errors"),
    [
        (pl.REINFORCE(**RAW), [1 + 0.5 * 3 + 0.25 * 4 - 2, 3 + 0.5 * 4 - 3], None),
        (pl.REINFORCE(baseline=False, **RAW), [1 + 0.5 * 3, 3], [0, 0]),
        (pl.A2C(gae_lambda=0.5, **RAW), [DELTAS[0] + 0.25 * DELTAS[1], DELTAS[1]], None),
    ],
)
def test_reinforce_and_a2c(algorithm, advantages, errors):
    losses = updated(algorithm, on_policy_state(algorithm), fresh=FRESH)[1]
    assert losses["policy"] == approx(-(LOG_PROBS * advantages).mean())
    assert losses["value"] == approx(np.square(errors or advantages).mean())
    assert losses["entropy"] == approx(-(np.exp(LOG_PROBS) @ LOG_PROBS))


@pytest.mark.parametrize("algorithm", [pl.IMPALA(**RAW), pl.APPO(epochs=1, gae_lambda=1, **RAW)])
def test_impala_and_appo_correct_for_the_policy_that_acted(algorithm):
    rows = FRESH._replace(log_prob=column(np.log([0.25, 0.5])))  # Ratios of 3, cut to 1, and of 0.5.
    advantages = np.array([DELTAS[0] + 0.5 * 0.5 * DELTAS[1], 0.5 * DELTAS[1]])
    losses = updated(algorithm, on_policy_state(algorithm), fresh=rows)[1]
    assert losses["policy"] == approx(-(advantages * (LOG_PROBS if type(algorithm) is pl.IMPALA else 1)).mean())
    assert losses["value"] == approx(np.square(advantages).mean())


@pytest.mark.parametrize(("kind", "limit"), [(pl.NPG, 0.01), (pl.TRPO, 0.01), (pl.TRPO, 2)])
def test_the_natural_step_solves_the_fisher_system_and_trpo_shortens_it(kind, limit):
    algorithm = kind(gae_lambda=0, max_kl=limit, damping=0.05, epochs=1, **RAW)
    state = on_policy_state(algorithm)
    inputs, actions, start = np.array([[0, 1], [1, 1]]), [1, 0], np.array([0, 0, 0, math.log(3)])

    def log_probs(weights):
        return np.array([np.log(softmax(x @ weights.reshape(2, 2)))[a] for x, a in zip(inputs, actions, strict=True)])

    scores = np.array([np.outer(x, np.eye(2)[a] - [0.25, 0.75]).ravel() for x, a in zip(inputs, actions, strict=True)])
    gradient = DELTAS @ scores / 2
    direction = np.linalg.solve(scores.T @ scores / 2 + 0.05 * np.eye(4), gradient)
    full = direction * math.sqrt(2 * limit / (gradient @ direction))

    def kl(share):
        return (np.expm1(change := log_probs(start + share * full) - LOG_PROBS) - change).mean()

    share = next(0.8**tries for tries in range(10) if kind is pl.NPG or kl(0.8**tries) <= limit)
    after, losses, _ = updated(algorithm, state, fresh=FRESH)
    assert np.array(after.policy.network.vector) == approx(start + share * full, abs=1e-3)
    assert (losses["kl"], losses["value"]) == approx((kl(share), np.square(DELTAS).mean()), rel=1e-2)
    assert losses["step_share"] == approx(share)


def test_n5_projection_on_atoms():
    returns = jnp.array([[0.0], [0.25], [5.0]]).repeat(3, 1)
    projected = project(returns, jnp.full((3, 3), 1 / 3), np.array([-1, 0, 1], np.float32))
    assert np.array(projected) == approx(np.array([[0, 1, 0], [0, 0.75, 0.25], [0, 0, 1]]))


ONE_STEP = lane([1], actions=column([1], np.int32))


@pytest.mark.parametrize("kind", [pl.C51, pl.Rainbow])
def test_c51_and_rainbow(kind):
    algorithm = kind(atoms=3, v_min=0, v_max=2, **PLAIN)
    state, chances = algorithm.init(TWO, KEY), np.array([[0.2, 0.3, 0.5], [0.5, 0.4, 0.1]])
    wanted = np.array([[0.1, 0.2, 0.7], [0, 0, 1]]) + 1e-9
    if algorithm.dueling:  # The value stream is the mean of the actions' logits.
        online, target = (np.concatenate([np.log(x).mean(0)[None], np.log(x) + 7]) for x in (chances, wanted))
    else:
        online, target = np.log(chances), np.log(wanted)
    bias = "mean_biases_0" if algorithm.dueling else "biases_0"
    state = acting_with(state, **{bias: online})._replace(target=filled(state.target, **{bias: target}))
    _, losses, errors = updated(algorithm, state, replayed=ONE_STEP)
    # The online network prefers action 0. Its returns become 1, 1.5 and 2.
    projected = np.array([0.1 + 0.1, 0.1 + 0.7])
    assert losses["td"] == approx(-projected @ np.log(chances[1, 1:]), rel=1e-4)
    assert errors[0] == approx(projected @ np.log(projected / chances[1, 1:]), rel=1e-4)
    assert (losses["q"], losses["outside"]) == approx((0.6, 0), abs=1e-5)


def test_the_quantile_loss_and_its_gradient():
    quantiles, fractions, targets = np.array([0.3, 2, -1.5]), np.array([0.1, 0.6, 0.8]), np.linspace(-2, 3, 11)
    loss, slopes = jax.value_and_grad(quantile_loss)(*map(jnp.array, (quantiles, fractions, targets)))
    assert loss == approx(pinball(quantiles, fractions, targets))
    nudged = [pinball(quantiles + 1e-6 * each, fractions, targets) for each in np.eye(3)]
    assert np.array(slopes) == approx((nudged - np.float64(pinball(quantiles, fractions, targets))) / 1e-6, abs=1e-4)


def test_qrdqn():
    algorithm = pl.QRDQN(atoms=2, double=False, **PLAIN)
    state = acting_with(state := algorithm.init(TWO, KEY), biases_0=[9, 9, 1, 5])._replace(
        target=filled(state.target, biases_0=[0, 7, 1, 7])
    )
    assert updated(algorithm, state, replayed=ONE_STEP)[1]["td"] == approx(pinball([1, 5], [0.25, 0.75], [1.5, 4.5]))


def implicit_state(algorithm):
    """The return at the fraction τ is x (3 - cos πτ) for action 0, and twice that for 1. The target doubles them."""
    state, layers = algorithm.init(TWO, KEY), {"embedding_weight": -np.eye(64)[1], "embedding_bias": 3}
    target = filled(state.target, mlp_weights_0=[2, 4], **layers)
    extra = {"proposal_bias": 100 * np.log([1, 3])} if type(algorithm) is pl.FQF else {}
    return acting_with(state, mlp_weights_0=[1, 2], **layers, **extra)._replace(target=target)


def curve(fractions):
    return 3 - np.cos(math.pi * np.array(fractions))


def test_iqn():
    algorithm, rows = pl.IQN(samples=3, **PLAIN), lane([1], observations=[1], actions=column([0], np.int32))
    own, later = np.array(noise(KEY, (2, 1, 3)))[:, 0]
    losses = updated(algorithm, implicit_state(algorithm), replayed=rows)[1]
    assert losses["td"] == approx(pinball(curve(own), own, 1 + 0.5 * 2 * 4 * curve(later)), rel=1e-5)


def test_fqf_and_the_step_of_its_fractions():
    algorithm, rows = (
        pl.FQF(atoms=2, fraction_entropy=0, **PLAIN),
        lane([1], observations=[1], actions=column([0], np.int32)),
    )
    state, middles = implicit_state(algorithm), [0.125, 0.625]
    after, losses, _ = updated(algorithm, state, replayed=rows)
    assert losses["td"] == approx(pinball(curve(middles), middles, 1 + 0.5 * 2 * 4 * curve(middles)), rel=1e-4)
    assert losses["q"] == approx(curve(middles) @ [0.25, 0.75], rel=1e-5)
    slope = 2 * curve(0.25) - curve(middles).sum()
    raw = after.optimizer.mean.named()["proposal.bias"][0] / after.optimizer.mean.named()["mlp.biases.0"][0]
    assert raw == approx(slope * 0.25 * 0.75 * 0.01 / -(0.125 + 0.625), rel=1e-3)  # Every target is far above.


def test_bdq():
    algorithm = pl.BDQ(bins=3, **PLAIN)
    state = algorithm.init(Spaces(LINE, Dict(a=MultiDiscrete([2, 1]), b=UNIT)), KEY)
    # The value, then the advantages of a's two entries and of b's bins.
    state = acting_with(state, biases_0=[1, 0, 2, 5, 6, 3, 0])._replace(
        target=filled(state.target, biases_0=[10, 4, 0, 9, 0, 3, 9])
    )
    rows = lane([1], actions={"a": jnp.zeros((1, 1, 2), int), "b": jnp.ones((1, 1, 1))})
    values, target = np.array([1 - 1, 1 + 0, 1 - 3]), 1 + 0.5 * np.mean([10 - 2, 10, 10 - 4])
    _, losses, errors = updated(algorithm, state, replayed=rows)
    assert (losses["td"], errors[0]) == approx((np.square(values - target).mean(), abs(values - target).sum()))


def test_pqn():
    algorithm = pl.PQN(epochs=1, trace_lambda=0.25, normalize_observations=False, **PLAIN)
    state = acting_with(algorithm.init(TWO, KEY), weights_0=[1, 0], biases_0=[2, 0])
    last = 3 + 0.5 * 4
    first = 1 + 0.5 * (0.75 * 3 + 0.25 * last)
    assert updated(algorithm, state, fresh=FRESH)[1]["td"] == approx((first**2 + (last - 3) ** 2) / 4)


@pytest.mark.parametrize("pretraining", [0, 1])
def test_dqfd(pretraining):
    algorithm = pl.DQfD(dueling=False, weight_decay=0.01, margin_weight=2, pretraining=pretraining, **PLAIN)
    state = acting_with(state := algorithm.init(TWO, KEY), biases_0=[2, 1])._replace(
        target=filled(state.target, biases_0=[8, 0])
    )
    own, shown = (
        lane([0, 0], actions=column([0, 0], np.int32))._replace(weight=jnp.array([0.5])),
        lane([1, 4], actions=column([1, 1], np.int32)),
    )
    _, losses, errors = updated(algorithm, state, replayed=own, demonstrations=shown)
    ours, theirs = huber(2 - 4) + huber(2 - 2), huber(1 - 5) + huber(1 - (1 + 2 + 2))
    assert losses["td"] == approx((0.5 * ours * (not pretraining) + theirs + 2 * (2 + 0.8 - 1)) / 2 + 0.01 * 5)
    assert errors.tolist() == [-2]


HALF = lane([1], actions=jnp.full((1, 1, 1), 0.5))


@pytest.mark.parametrize("kind", [pl.DDPG, pl.TD3])
def test_a2_ddpg_and_td3(kind):
    algorithm = kind(tau=0.1, learning_rate=1e-6, **PLAIN)
    state, twin = algorithm.init(Spaces(LINE, UNIT), KEY), kind is pl.TD3
    critics = filled(state.critics, **{"0_weights_0": [0, 4]}, **({"1_biases_0": 1} if twin else {}))
    later = filled(state.critics, **{"0_weights_0": [0, 2], "0_biases_0": 1}, **({"1_biases_0": 2.7} if twin else {}))
    actors = [filled(state.policy.network, biases_0=math.atanh(each)) for each in (0.25, 0.9)]
    state = state._replace(policy=replace(state.policy, network=actors[0]), critics=critics, targets=(actors[1], later))
    rows = jax.tree.map(lambda x: x.repeat(50, axis=1), HALF)
    actions = np.clip(0.9 + twin * np.clip(0.2 * np.array(jax.random.normal(KEY, (50, 1))), -0.5, 0.5), -1, 1)
    targets = 1 + 0.5 * np.minimum(2 * actions + 1, 2.7 if twin else 99)
    after, losses, _ = updated(algorithm, state, replayed=rows)
    assert losses["critic"] == approx(((2 - targets) ** 2 + twin * (1 - targets) ** 2).mean(), rel=1e-5)
    assert losses["actor"] == approx(-1, rel=1e-4)
    assert after.targets[1].vector == approx(np.array(0.9 * later.vector + 0.1 * critics.vector), abs=1e-5)
    again = updated(algorithm, after, replayed=rows)[0]
    assert (again.policy.network.vector == after.policy.network.vector).all() == twin


def soft_state(algorithm, critics, targets):
    """Its actor is a standard normal, squashed. Gives also the actions and log-densities that KEY draws."""
    state = acting_with(algorithm.init(Spaces(LINE, UNIT), KEY))
    state = state._replace(critics=filled(state.critics, **critics))
    draws = [NormalDist().inv_cdf(u) for u in noise(KEY, (2, 1, 1)).ravel().tolist()]
    state = state._replace(targets=filled(state.targets, **targets)) if targets else state
    return state, np.tanh(draws), [math.log(NormalDist().pdf(u) / (1 - math.tanh(u) ** 2)) for u in draws]


def test_redq():
    algorithm, later = pl.REDQ(critics=4, temperature=2, **PLAIN), np.array([5, 6, 7, 8])
    state, _, logs = soft_state(algorithm, {"biases_0": [1, 2, 3, 6]}, {"biases_0": later})
    chosen = np.argsort(noise(jax.random.fold_in(KEY, 1), (4,)))[:2]
    target, losses = 1 + 0.5 * (later[chosen].min() - 2 * logs[1]), updated(algorithm, state, replayed=HALF)[1]
    assert losses["critic"] == approx(0.5 * np.square(np.array([1, 2, 3, 6]) - target).sum(), rel=1e-4)
    assert losses["actor"] == approx(2 * logs[0] - 3, abs=1e-3)


def test_tqc():
    algorithm = pl.TQC(atoms=2, dropped=1, temperature=2, **PLAIN)
    state, _, logs = soft_state(
        algorithm, {"0_biases_0": [1, 4], "1_biases_0": [0, 7]}, {"0_biases_0": [9, 2], "1_biases_0": [8, 3]}
    )
    targets, losses = 1 + 0.5 * (np.array([2, 3]) - 2 * logs[1]), updated(algorithm, state, replayed=HALF)[1]
    assert losses["critic"] == approx(pinball([1, 4, 0, 7], [0.25, 0.75] * 2, targets) / 2, rel=1e-4)
    assert losses["actor"] == approx(2 * logs[0] - 3, abs=1e-3)


@pytest.mark.parametrize("count", [1, 20, 28])
def test_the_lowest_atoms_are_those_that_sorting_gives(count):
    values = np.random.default_rng(0).integers(9, size=(30, 5)).astype(np.float32)
    assert (np.sort(lowest(jnp.array(values), count), axis=0) == np.sort(values, axis=0)[:count]).all()


@pytest.mark.parametrize("settled", [False, True])
def test_crossq(settled):
    algorithm = pl.CrossQ(critic_hidden=(), temperature=2, tau=0.1, settling=1 - settled, **PLAIN)
    critics = {"0_gains_0": [1, 1], "0_layers_weights_0": [3, 0], "1_layers_biases_0": 2}
    state, _, logs = soft_state(algorithm, critics, None)
    # The observations 0 and 1 are normalised together. Corrected, that is the same as by the running statistics.
    now, later = 3 * (np.array([0, 1]) / math.sqrt(1.001) if settled else np.array([-0.5, 0.5]) / math.sqrt(0.251))
    target, (after, losses, _) = 1 + 0.5 * (min(later, 2) - 2 * logs[1]), updated(algorithm, state, replayed=HALF)
    assert losses["critic"] == approx(0.5 * ((now - target) ** 2 + (2 - target) ** 2), rel=1e-4)
    assert (after.targets[0][0].mean[0], after.targets[0][0].variance[0]) == approx((0.05, 0.9 + 0.025))


def test_discrete_sac():
    algorithm = pl.DiscreteSAC(temperature=2, learning_rate=1e-3, **PLAIN)
    state, entropy = acting_with(algorithm.init(TWO, KEY), biases_0=[0, math.log(3)]), -(np.exp(LOG_PROBS) @ LOG_PROBS)
    critics, targets = (
        filled(state.critics, **{"0_biases_0": a, "1_biases_0": b}) for a, b in (([1, 5], [2, 3]), ([4, 9], [6, 8]))
    )
    after, losses, _ = updated(algorithm, state._replace(critics=critics, targets=targets), replayed=ONE_STEP)
    target = 1 + 0.5 * (0.25 * 4 + 0.75 * 8 + 2 * entropy)
    assert losses["critic"] == approx((5 - target) ** 2 + (3 - target) ** 2, rel=1e-5)
    assert losses["actor"] == approx(-(0.25 * 1 + 0.75 * 3 + 2 * entropy))
    assert entropy > 0.5 * math.log(2) and after.log_temperature == approx(math.log(2) - 1e-3, abs=1e-5)


def test_psrl_plans_in_its_posterior():
    algorithm = pl.PSRL(gamma=0.5, prior_visits=3, reward_mean=1, tolerance=1e-6)
    rows = lane([2, 4, 6], actions=column([0, 0, 0], np.int32), truncated=[0], terminated=[2], first=[0, 1])
    rows = rows._replace(observation=column([0, 0, 1], np.int32), next_observation=column([0, 1, 1], np.int32))
    after = updated(algorithm, algorithm.init(Spaces(Discrete(2), Discrete(1)), KEY), fresh=rows)[0]
    chances, rewards = np.array([[2 / 5, 2 / 5], [1 / 4, 1 / 4]]), [(1 + 2 + 4) / 3, (1 + 6) / 2]
    assert after.policy.network.named()["believed"].ravel() == approx(
        np.linalg.solve(np.eye(2) - 0.5 * chances, rewards), abs=1e-4
    )


def test_dirichlet_draws_have_the_right_mean_and_variance():
    shapes = np.array([0.05, 0.95, 4], np.float32)
    draws, mean = np.array(dirichlet(KEY, jnp.tile(shapes, (20_000, 1)))), shapes / 5
    assert draws.mean(0) == approx(mean, abs=0.005) and draws.var(0) == approx(mean * (1 - mean) / 6, rel=0.15)


@pytest.mark.parametrize("favours", ["lasting", "ending"])
def test_gails_discriminator(favours):
    (part,) = pl.GAIL(discriminator_hidden=(), discriminator_learning_rate=0, favours=favours).needs.rewards
    state = part.init(Spaces(Box(0, 0, (1,)), UNIT), KEY)
    state = state._replace(judge=replace(state.judge, network=filled(state.judge.network, weights_0=[0, 2])))
    own, shown = lane([9, 9], actions=jnp.array([[[-3.0]], [[0.25]]])), lane([0], actions=jnp.full((1, 1, 1), 0.5))
    after, rewards = part.update(state, own, shown, jnp.float32(0), KEY)
    ours, experts = 1 / (1 + np.exp([2, -0.5])), 1 / (1 + math.exp(-1))
    assert after.figures["discriminator"] == approx(-np.log(1 - ours).mean() - math.log(experts))
    assert np.ravel(rewards) == approx(-np.log(1 - ours) if favours == "lasting" else np.log(ours), rel=1e-5)


def test_rnd():
    part = pl.RND(weight=2, hidden=(), features=1, learning_rate=0)
    state = part.init(Spaces(Discrete(3), Discrete(2)), KEY)
    state = state._replace(embedder=replace(state.embedder, network=filled(state.embedder.network, biases_0=1)))
    state = state._replace(fixed=filled(state.fixed, weights_0=[0, 2, 4]))
    rows = FRESH._replace(observation=column([0, 1], np.int32), next_observation=column([1, 2], np.int32))
    after, rewards = part.update(state, rows, None, jnp.float32(0), KEY)
    assert (
        np.ravel(rewards) == approx([1, 3] + 2 * np.array([1, 9]) / math.sqrt(41)) and after.figures["curiosity"] == 5
    )
    assert np.ravel(part.rewards(after, rows, jnp.float32(0))) == approx(np.ravel(rewards))


def test_icm():
    part = pl.ICM(weight=1, hidden=(), features=1, learning_rate=0, forward_share=0.25)
    state = part.init(Spaces(Discrete(3), Discrete(2)), KEY)
    state = state._replace(
        embedder=replace(state.embedder, network=filled(state.embedder.network, weights_0=[0, 1, 5]))
    )
    state = state._replace(
        others=(filled(state.others[0], biases_0=[0, math.log(3)]), filled(state.others[1], weights_0=[1, 0, 2]))
    )
    rows = FRESH._replace(observation=column([0, 1], np.int32), next_observation=column([1, 2], np.int32))
    after, rewards = part.update(state, rows, None, jnp.float32(0), KEY)
    squares = np.array([(2 - 1) ** 2, (1 - 5) ** 2]) / 2
    assert after.figures["curiosity"] == approx((0.75 * -LOG_PROBS + 0.25 * squares).mean())
    assert np.ravel(rewards) == approx([1, 3] + squares / math.sqrt(np.square(squares).mean()))
