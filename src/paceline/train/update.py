"""The learning half of a round as one pure function: recall, scale rewards, store, then all of the round's updates."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from paceline.algorithms.base import Algorithm, Losses
from paceline.data.preprocess import ClipRewards
from paceline.data.seeds import stream
from paceline.data.spaces import Spaces
from paceline.data.trajectory import Trajectory
from paceline.errors import PacelineError
from paceline.maths import value_at
from paceline.maths.random import as_key, key_bits
from paceline.maths.returns import RewardScale
from paceline.replay.ring import Replay


class Learned(NamedTuple):
    """All that learning changes."""

    algorithm: Any
    replay: Replay | None
    reward_scale: RewardScale | None
    keys: Any  # For the algorithm and for replay. They count up by one at each update.
    carry: Any  # With memory: each lane's, as acting has it after the rows seen so far.


def begin(algorithm: Algorithm, spaces: Spaces, lanes: int, seed: int) -> Learned:
    keys = key_bits([stream(seed, purpose) for purpose in ("init", "update", "replay")])
    state, needs, replay = algorithm.init(spaces, as_key(keys[0])), algorithm.needs, None
    policy = algorithm.policy(state)
    if wanted := needs.replayed:
        if wanted.capacity < (least := lanes * max(wanted.length, 2)):
            raise PacelineError(
                f"A capacity of {wanted.capacity} is too small for {lanes} copies. Use {least} or more."
            )
        burn_in = wanted.burn_in if policy.remembers else None
        stored = policy.remembers and wanted.burn_in < getattr(policy.network.torso.core, "reach", math.inf)
        carry = policy.initial_carry(1) if stored else None
        replay = Replay.start(spaces, lanes, wanted.capacity, wanted.prioritized, burn_in, carry)
    reward_scale = None if needs.scale_rewards is None else RewardScale.start(lanes)
    return Learned(state, replay, reward_scale, keys[1:], policy.initial_carry(lanes) if policy.remembers else None)


def learn(
    algorithm: Algorithm, learned: Learned, fresh: Trajectory, steps: Array, updates: Array
) -> tuple[Learned, Losses]:
    """Gives the sum of each loss over the updates. `updates` counts only where there is replay."""
    needs, policy = algorithm.needs, algorithm.policy(learned.algorithm)
    if policy.remembers:
        # This is still the policy that acted, so running it again gives the carries that acting had.
        _, before, after = policy.unroll(
            policy.network, fresh._replace(carry=jax.tree.map(lambda x: x[None], learned.carry))
        )
        fresh, learned = fresh._replace(carry=before), learned._replace(carry=jax.tree.map(lambda x: x[-1], after))
    if clip := policy.spaces.senses.preprocess.find(ClipRewards):
        fresh = fresh._replace(reward=jnp.clip(fresh.reward, -clip.limit, clip.limit))
    if learned.reward_scale is not None and needs.scale_rewards is not None:
        reward_scale, fresh = learned.reward_scale.apply(fresh, needs.scale_rewards)
        learned = learned._replace(reward_scale=reward_scale)

    @jax.jit  # So that it is traced once, though it is called for its shapes too.
    def update(learned: Learned) -> tuple[Learned, Losses]:
        streams, replay = {} if learned.replay else {"fresh": fresh}, learned.replay
        if replay and (wanted := needs.replayed):
            beta = value_at(wanted.beta, steps)
            streams["replayed"], index = replay.sample(as_key(learned.keys[1]), wanted.batch, wanted.length, beta)
        state, losses, errors = algorithm.update(learned.algorithm, streams, steps, as_key(learned.keys[0]))
        if replay and wanted and errors is not None:
            replay = replay.prioritize(index, errors, wanted.alpha)
        losses = {name: jnp.asarray(value, jnp.float32) for name, value in losses.items()}
        return learned._replace(algorithm=state, replay=replay, keys=learned.keys + np.array([1, 0], np.uint32)), losses

    def add_update(_: Array, loop: tuple[Learned, Losses]) -> tuple[Learned, Losses]:
        learned, losses = update(loop[0])
        return learned, jax.tree.map(jnp.add, loop[1], losses)

    if learned.replay is None:
        return update(learned)
    state = algorithm.observe(learned.algorithm, fresh) if hasattr(algorithm, "observe") else learned.algorithm
    learned = learned._replace(algorithm=state, replay=learned.replay.add(fresh))
    zeros = dict.fromkeys(jax.eval_shape(update, learned)[1], np.float32(0))
    return jax.lax.fori_loop(0, updates, add_update, (learned, zeros))
