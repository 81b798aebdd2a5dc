"""The learning half of a round as one pure function: recall, scale rewards, store, then all of the round's updates."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from paceline.algorithms.base import Algorithm, Losses
from paceline.algorithms.teams import apart, together
from paceline.data.preprocess import ClipRewards
from paceline.data.seeds import stream
from paceline.data.spaces import Spaces
from paceline.data.trajectory import Trajectory
from paceline.errors import PacelineError, name_of
from paceline.maths import value_at
from paceline.maths.masks import where_lanes
from paceline.maths.random import as_key, key_bits
from paceline.maths.returns import RewardScale
from paceline.policy.policy import Policy
from paceline.replay.logged import Logged
from paceline.replay.ring import Replay


class Learned(NamedTuple):
    """All that learning changes."""

    algorithm: Any
    replay: Replay | None
    reward_scale: RewardScale | None
    keys: Any  # For the algorithm and for replay. They count up by one at each update.
    carry: Any  # With memory: each lane's, as acting has it after the rows seen so far.


def begin(algorithm: Algorithm, spaces: Spaces, lanes: int, seed: int, *, with_logs: bool = False) -> Learned:
    """With no `lanes`, nothing is collected."""
    keys = key_bits([stream(seed, purpose) for purpose in ("init", "update", "replay")])
    needs, replay = algorithm.needs, None
    if (needs.state or needs.joint) and not spaces.team.size:
        raise PacelineError(f"{name_of(algorithm)} is for a game of several agents. For one agent, use PPO or DQN.")
    if needs.state and needs.replayed and not needs.joint:
        raise PacelineError("Replay keeps a game's state only in joint rows. Set Needs(joint=True) too.")
    state = algorithm.init(spaces, as_key(keys[0]))
    policy = algorithm.policy(state)
    own_carry = policy.initial_carry(lanes) if policy.remembers else None
    lanes //= spaces.team.size if needs.joint else 1
    if lanes and (wanted := needs.replayed):
        if wanted.capacity < (least := lanes * max(wanted.length, 2)):
            raise PacelineError(
                f"A capacity of {wanted.capacity} is too small for {lanes} copies. Use {least} or more."
            )
        burn_in = wanted.burn_in if policy.remembers else None
        stored = policy.remembers and wanted.burn_in < getattr(policy.network.torso.core, "reach", math.inf)
        carry = policy.initial_carry(1) if stored and not with_logs else None
        replay = Replay.start(spaces, lanes, wanted.capacity, wanted.prioritized, burn_in, carry, joint=needs.joint)
    reward_scale = None if needs.scale_rewards is None or not lanes else RewardScale.start(lanes)
    return Learned(state, replay, reward_scale, keys[1:], own_carry)


def widened(learned: Learned, policy: Policy, lanes: int) -> Learned:
    """With new lanes added, to make that many."""
    blank = (
        learned.reward_scale and RewardScale.start(lanes).returns,
        None if learned.carry is None else policy.initial_carry(lanes),
    )
    had = (learned.reward_scale and learned.reward_scale.returns, learned.carry)
    returns, carry = jax.tree.map(lambda old, new: np.concatenate([old, new[len(old) :]]), had, blank)
    reward_scale = learned.reward_scale and learned.reward_scale._replace(returns=returns)
    return learned._replace(
        replay=learned.replay and learned.replay.widened(lanes), reward_scale=reward_scale, carry=carry
    )


def learn(
    algorithm: Algorithm, learned: Learned, fresh: Any, steps: Array, updates: Array, logs: Sequence[Logged] = ()
) -> tuple[Learned, Losses]:
    """Gives the sum of each loss over the updates. `updates` counts only where there is replay, or there are `logs`."""
    needs = algorithm.needs
    if fresh is not None:
        learned, fresh = _prepared(algorithm, learned, fresh)

    @jax.jit  # So that it is traced once, though it is called for its shapes too.
    def update(learned: Learned) -> tuple[Learned, Losses]:
        streams, replay = {"fresh": fresh}, learned.replay
        if wanted := needs.replayed:
            keys = [as_key(learned.keys[1] + np.array([0, number], np.uint32)) for number in range(1 + len(logs))]
            draws = [
                own.replay.sample(key, own.rows, wanted.length)[0] for own, key in zip(logs, keys[1:], strict=True)
            ]
            if replay:
                rows, beta = wanted.batch - sum(own.rows for own in logs), value_at(wanted.beta, steps)
                drawn, index = replay.sample(keys[0], rows, wanted.length, beta)
                draws.append(drawn)
            streams = {
                "replayed": jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), *draws) if logs else draws[0]
            }
        state, losses, errors = algorithm.update(learned.algorithm, streams, steps, as_key(learned.keys[0]))
        if replay and wanted and errors is not None:
            replay = replay.prioritize(index, errors, wanted.alpha)
        losses = {name: jnp.asarray(value, jnp.float32) for name, value in losses.items()}
        return learned._replace(algorithm=state, replay=replay, keys=learned.keys + np.array([1, 0], np.uint32)), losses

    def add_update(_: Array, loop: tuple[Learned, Losses]) -> tuple[Learned, Losses]:
        learned, losses = update(loop[0])
        return learned, jax.tree.map(jnp.add, loop[1], losses)

    if needs.replayed is None:
        return update(learned)
    if learned.replay:
        state = algorithm.observe(learned.algorithm, fresh) if hasattr(algorithm, "observe") else learned.algorithm
        learned = learned._replace(algorithm=state, replay=learned.replay.add(fresh))
    zeros = dict.fromkeys(jax.eval_shape(update, learned)[1], np.float32(0))
    return jax.lax.fori_loop(0, updates, add_update, (learned, zeros))


def _prepared(algorithm: Algorithm, learned: Learned, fresh: Trajectory) -> tuple[Learned, Trajectory]:
    needs, policy = algorithm.needs, algorithm.policy(learned.algorithm)
    if policy.remembers:
        # This is still the policy that acted, so running it again gives the carries that acting had.
        agents = apart(fresh) if needs.joint else fresh
        _, before, after = policy.unroll(
            policy.network, agents._replace(carry=jax.tree.map(lambda x: x[None], learned.carry))
        )
        if needs.joint:  # An absent agent will join with an empty memory.
            blank = policy.initial_carry(agents.valid.shape[1])
            before = together(
                jax.vmap(where_lanes, (0, 0, None))(agents.valid, before, blank), fresh.observation["status"].shape[2]
            )
        fresh, learned = fresh._replace(carry=before), learned._replace(carry=jax.tree.map(lambda x: x[-1], after))
    if clip := policy.spaces.senses.preprocess.find(ClipRewards):
        fresh = fresh._replace(reward=jnp.clip(fresh.reward, -clip.limit, clip.limit))
    if learned.reward_scale is not None and needs.scale_rewards is not None:
        reward_scale, fresh = learned.reward_scale.apply(fresh, needs.scale_rewards)
        learned = learned._replace(reward_scale=reward_scale)
    return learned, fresh
