import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from pytest import approx
from toys import UNIT, Screen

from paceline import DQN, PPO, PacelineError, Senses, Spaces, Trainer, evaluate
from paceline.maths.random import as_key
from paceline.networks.convolution import _by_library, _by_patches, max_pool
from paceline.replay.ring import Replay

KEY = as_key(np.array([3, 4], np.uint32))


def policy_for(space, **settings):
    ppo = PPO(hidden=(), **settings)
    return ppo.init(Spaces(space, Discrete(3), ppo.senses), KEY).policy


@pytest.mark.parametrize(("size", "stride"), [(8, 4), (4, 2), (3, 1)])
def test_convolution_by_patches_equals_xlas_own_and_so_do_its_gradients(size, stride):
    rng = np.random.default_rng(0)
    x, weight = rng.normal(size=(2, 19, 14, 3)).astype("f"), rng.normal(size=(size, size, 3, 5)).astype("f")
    ours, theirs = (
        jax.value_and_grad(lambda x, weight, f=f: jnp.sin(f(x, weight, stride)).sum(), (0, 1))(x, weight)
        for f in (_by_patches, _by_library)
    )
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert np.array(a) == approx(np.array(b), abs=2e-3)
    pooled = jax.lax.reduce_window(
        x, -np.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), [(0, 0), (1, 1), (1, 1), (0, 0)]
    )
    assert (max_pool(x) == pooled).all()


def test_the_encoders_have_their_papers_sizes():
    nature = policy_for(Box(0, 255, (84, 84), np.uint8), preprocess="frame_stack(4)").weights()
    assert sum(array.size for name, array in nature.items() if "torso" in name) == 8_224 + 32_832 + 36_928 + 1_606_144
    impala = policy_for(Box(0, 255, (64, 64, 3), np.uint8), encoder="impala").weights()
    assert [array.ndim for array in impala.values()].count(4) == 15
    assert impala["network.torso.encoders.0.dense.weight"].shape == (8 * 8 * 32, 256)


@pytest.mark.parametrize("encoder", ["nature", "impala"])
def test_channels_first_or_last_bytes_or_floats_and_any_batch_give_the_same(encoder):
    images = np.random.default_rng(0).integers(256, size=(37, 36, 40, 3), dtype=np.uint8)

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
