import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from pytest import approx
from toys import UNIT, Screen

from paceline import DQN, PPO, PacelineError, Senses, Spaces, Trainer, Trajectory, evaluate
from paceline.data.images import height_axis
from paceline.maths.random import as_key
from paceline.networks.convolution import _convolve, _in_one_layout, max_pool
from paceline.networks.own import with_quick_convolutions
from paceline.networks.torso import flatten
from paceline.replay.ring import Replay

KEY = as_key(np.array([3, 4], np.uint32))
pytestmark = pytest.mark.usefixtures("float32_products")


def policy_for(space, **settings):
    ppo = PPO(hidden=(), **settings)
    return ppo.init(Spaces(space, Discrete(3), ppo.senses), KEY).policy


@pytest.mark.parametrize("seed", range(8))
def test_convolution_and_its_gradients_equal_xlas_own(seed):
    rng = np.random.default_rng(seed)
    x, weight = rng.normal(size=(2, 19, 14, 3)).astype("f"), rng.normal(size=(*rng.integers(1, 9, 2), 3, 5)).astype("f")
    options = tuple(rng.integers(1, 5, 2).tolist()), tuple(map(tuple, rng.integers(3, size=(2, 2)).tolist()))
    ours, theirs = (
        jax.value_and_grad(lambda x, weight, f=f: jnp.sin(f(x, weight, *options)).sum(), (0, 1))(x, weight)
        for f in (_in_one_layout, _convolve)
    )
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert np.array(a) == approx(np.array(b), abs=2e-3)
    pooled = jax.lax.reduce_window(
        x, -np.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), [(0, 0), (1, 1), (1, 1), (0, 0)]
    )
    assert (max_pool(x) == pooled).all()


def test_a_users_convolutions_are_replaced_with_no_change_in_results():
    layers = [
        eqx.nn.Conv2d(3, 4, 3, 2, 1, key=KEY),
        eqx.nn.Lambda(jax.nn.relu),
        eqx.nn.Conv2d(4, 4, 2, groups=2, key=KEY),
    ]
    network, x = (
        eqx.nn.Sequential([*layers, eqx.nn.Conv2d(4, 2, (2, 3), key=KEY)]),
        jax.random.normal(KEY, (5, 3, 12, 14)),
    )

    def replaced(network):
        return (with_quick_convolutions(jax.vmap(lambda one: network(one * one)), x) ** 2).sum()

    ours = eqx.filter_value_and_grad(replaced)(network)
    theirs = eqx.filter_value_and_grad(lambda network: (jax.vmap(network)(x * x) ** 2).sum())(network)
    assert ("custom_vjp" in str(jax.make_jaxpr(lambda: replaced(network))())) == (jax.default_backend() == "cpu")
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert np.array(a) == approx(np.array(b), rel=1e-4, abs=1e-4)


def test_the_encoders_have_their_papers_sizes():
    nature = policy_for(Box(0, 255, (84, 84), np.uint8), preprocess="frame_stack(4)").weights()
    assert sum(array.size for name, array in nature.items() if "torso" in name) == 8_224 + 32_832 + 36_928 + 1_606_144
    impala = policy_for(Box(0, 255, (64, 64, 3), np.uint8), encoder="impala").weights()
    assert [array.ndim for array in impala.values()].count(4) == 15
    assert impala["network.torso.encoders.0.dense.weight"].shape == (8 * 8 * 32, 256)


@pytest.mark.parametrize("encoder", ["nature", "impala"])
def test_channels_first_or_last_bytes_or_floats_and_any_batch_give_the_same(encoder):
    images = np.random.default_rng(0).integers(256, size=(259, 36, 40, 3), dtype=np.uint8)

    def latent(space, images):
        policy = policy_for(space, encoder=encoder, normalize_observations=False)
        return np.array(jax.jit(lambda images: policy.network.embed(policy.features(images)))(images))

    last = latent(Box(0, 255, (36, 40, 3), np.uint8), images)
    assert latent(Box(0, 255, (3, 36, 40), np.uint8), images.transpose(0, 3, 1, 2)[-2:]) == approx(last[-2:], abs=1e-4)
    assert latent(Box(0, 1, (36, 40, 3)), images[:2] / np.float32(255)) == approx(last[:2], abs=1e-4)


@pytest.mark.parametrize(
    ("space", "images"),
    [
        (Dict(a=Box(0, 255, (40, 40, 1), np.uint8), b=UNIT, c=Box(0, 255, (2, 36, 36, 3), np.uint8)), (("a",), ("c",))),
        (Box(0, 255, (7, 7, 3), np.uint8), ()),
        (Box(-5, 5, (50, 50)), ()),
    ],
)
def test_only_large_images_are_convolved_unasked(space, images):
    assert policy_for(space).inputs.images == images


def test_an_encoder_that_does_not_fit_is_refused():
    with pytest.raises(PacelineError, match="needs an image"):
        policy_for(UNIT, encoder="impala")
    with pytest.raises(PacelineError, match="36×36 or more"):
        policy_for(Box(0, 255, (10, 10, 4), np.uint8), encoder="nature")


@pytest.mark.parametrize(
    ("algorithm", "shape", "steps"),
    [
        (PPO(rollout=32, epochs=4, gamma=0), (36, 36), 2_000),
        (DQN(encoder="impala", warmup=100, batch=16, gamma=0, hidden=(), learning_rate=1e-3), (20, 24, 1), 1_000),
    ],
)
def test_it_learns_from_pixels(algorithm, shape, steps):
    trainer = Trainer(algorithm, Screen, env_kwargs={"shape": shape}, envs=4)
    trainer.train(steps)
    assert evaluate(trainer.agent, Screen, 20).return_mean == 4


def test_a_million_atari_steps_fit_in_8_gb():
    spaces = Spaces(Box(0, 255, (210, 160, 3), np.uint8), Discrete(6), Senses("atari"))
    replay = Replay.start(spaces, 8, 10_000, prioritized=True)
    assert 100 * sum(leaf.nbytes for leaf in jax.tree.leaves(replay)) < 7.2e9


def test_next_observations_are_encoded_rightly_though_most_are_reused():
    rng, policy = np.random.default_rng(0), policy_for(Dict(eye=Box(0, 255, (36, 36), np.uint8), x=UNIT))
    eyes, xs = rng.integers(256, size=(2, 9, 5, 36, 36), dtype=np.uint8), rng.random((2, 9, 5, 1), "f")
    for column, follows in ((eyes, rng.random((8, 5)) < 0.8), (xs, rng.random((8, 5)) < 0.8)):
        column[1, :-1][follows] = column[0, 1:][follows]
    now, later = ({"eye": eye, "x": x} for eye, x in zip(eyes, xs, strict=True))
    ours = jax.jit(policy.latents)(policy.network, Trajectory(now, None, None, later, *[None] * 4))[1]
    assert np.array(flatten(ours)) == approx(np.array(policy.network.embed(policy.features(flatten(later)))), abs=1e-4)


def test_images_stay_images_through_preprocessors_and_tables_stay_tables():
    assert policy_for(Box(0, 1, (40, 40, 3)), preprocess="grey frame_stack(2)").inputs.images == ((),)
    space = Dict(
        eye=Box(0, 255, (50, 50, 3)), depth=Box(0, 99, (50, 50)), joints=Box(-99, 99, (7, 3)), mode=Discrete(3)
    )
    policy = policy_for(space, preprocess=[lambda o: o | {"joints": o["joints"] / 2}, "resize(36, 36) clip(-5, 5)"])
    seen = policy.spaces.view.seen.space
    assert policy.inputs.images == (("depth",), ("eye",)) and seen["eye"] == Box(0, 255, (36, 36, 3))
    assert seen["joints"] == Box(-5, 5, (7, 3)) and seen["mode"] == Discrete(3)
    assert [height_axis(shape) for shape in [(17, 9, 9), (9, 9, 17), (3, 84, 84), (4, 84, 84, 3)]] == [1, 0, 1, 1]
