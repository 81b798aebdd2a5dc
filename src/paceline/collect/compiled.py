"""Samples from a compiled environment, as the same rows that any other gives."""

import copy
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium
import jax
import numpy as np

from paceline.collect.quota import Unit, shares
from paceline.collect.sampler import LONGEST_EPISODE, BatchMode, Sample, warn_of_endless_episode
from paceline.collect.traced import FAULTS, Lanes, Played, Quota, Stepper, env_key
from paceline.data.layout import MisfitError, branch, field
from paceline.data.masks import LATE_MASK, MASK
from paceline.data.recorder import row_dtype, view_columns
from paceline.data.seeds import streams
from paceline.data.spaces import Spaces
from paceline.envs.compiled import CompiledEnv
from paceline.envs.group import Info
from paceline.envs.source import EnvSource
from paceline.errors import HaltedError, PacelineError
from paceline.maths.compiling import jit
from paceline.maths.random import is_key, key_bits
from paceline.policy.acting import PolicyActor

STEPS_A_CALL = 128
_ANY_KEY = np.zeros(2, np.uint32)


class CompiledCopies:
    """One object stands for all copies, since their states are arrays."""

    halted = False

    def __init__(self, source: EnvSource, count: int, *, keep_infos: bool) -> None:
        self.source, self.count, self.keep_infos, self.first = source, count, keep_infos, None
        self.env: CompiledEnv = source.make()
        self.expects_no_mask = False
        self.spaces = Spaces.raw(self.env.observation_space, self.env.action_space)

    def offers_masks(self) -> bool:
        result = jax.eval_shape(self.env.reset, env_key(_ANY_KEY))
        self.expects_no_mask = not (isinstance(result, tuple) and isinstance(result[-1], dict) and MASK in result[-1])
        return not self.expects_no_mask

    def remake(self) -> None:
        """It has no state of its own to lose."""

    def close(self) -> None:
        """It holds nothing."""


class CompiledSampler:
    """Has the methods of `Sampler` and of `ResumableSampler`. `actor` only holds the policy."""

    def __init__(
        self,
        copies: CompiledCopies,
        actor: PolicyActor,
        batch_mode: BatchMode,
        length: int,
        *,
        keep_rows: bool,
        keep_raw: bool,
    ) -> None:
        self.copies, self.actor, self._whole = copies, actor, batch_mode == "complete_episodes"
        self._length, self._keep_rows, self._dtype = length, keep_rows, row_dtype(actor.spaces, raw=keep_raw)
        self._calls: list[tuple[str, tuple]] = []
        self._warned = False
        self._trace()
        with self.tracing():
            self._unused = self.stepper.start(actor.policy)

    def seed(self, seed: int, purpose: str, *numbers: int) -> None:
        keys = [
            key_bits(streams(seed, f"{purpose} {use}", numbers, self.copies.count)) for use in ("act", "env", "reset")
        ]
        self.lanes = self._unused._replace(keys=np.stack(keys, 1))
        self._episodes, self._started = -1 - np.arange(self.copies.count), 0  # Apart, even if never numbered.
        self._episode_infos: list[list[Info]] = [[] for _ in range(self.copies.count)]

    def sample(self, count: int, unit: Unit = "steps") -> Sample:
        actor, whole = self.actor, unit == "episodes" or self._whole
        quota = Quota(
            np.array(shares(count, self.copies.count), np.int32), np.bool_(unit == "episodes"), np.bool_(whole)
        )
        sample, rows = Sample(np.zeros(0, self._dtype), [], [], [], {}), []
        while (quota.left > 0).any() or (whole and unit == "steps" and not np.all(self.lanes.between)):
            if self.copies.halted:
                raise HaltedError
            with self.tracing():
                self.lanes, quota, played = self._play(actor.leaves, self.lanes, quota, actor.structure, actor.explore)
            self.require_sound(self.lanes)
            quota, played = jax.device_get((quota, played))
            steps = played.trajectory
            ended = steps.valid & (steps.terminated | steps.truncated)
            sample.returns.extend(played.total[ended].tolist())
            sample.lengths.extend((played.t[ended] + 1).tolist())
            if self._keep_rows:
                rows.append(self._rows(played))
            if self.copies.keep_infos:
                self._add_infos(played, rows[-1], sample)
        if whole and LONGEST_EPISODE in sample.lengths and not self._warned:
            self._warned = True
            warn_of_endless_episode(self.copies.source.name)
        return sample._replace(rows=np.concatenate([sample.rows, *rows]))

    def require_sound(self, lanes: Lanes) -> None:
        if (faults := np.asarray(lanes.fault))[:, 0].any():
            step, lane, code = min((step, lane, code) for lane, (code, step) in enumerate(faults.tolist()) if code)
            raise MisfitError(
                f"{self.copies.source.name}, copy {lane}, at step {step}: {FAULTS[code]}. Fix the environment."
            )

    @contextmanager
    def tracing(self) -> Iterator[None]:
        try:
            yield
        except MisfitError as error:
            raise PacelineError(f"{self.copies.source.name}: {error}. Fix the environment.") from None

    def abandon(self, lanes: Collection[int]) -> None:
        between = np.asarray(self.lanes.between) | np.isin(range(self.copies.count), list(lanes))
        self.lanes = self.lanes._replace(between=between, fault=self._unused.fault)

    def mark(self) -> tuple:
        return self.lanes, self._episodes, self._started, [(infos, len(infos)) for infos in self._episode_infos]

    def rewind(self, mark: tuple) -> None:
        self.lanes, self._episodes, self._started, infos = mark
        self._episode_infos = [each[:count] for each, count in infos]

    def state(self) -> dict[str, Any]:
        arrays = [
            np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf) for leaf in jax.tree.leaves(self.lanes)
        ]
        return {"lanes": arrays, "episodes": (self._episodes, self._started, self._episode_infos), "calls": self._calls}

    def restore(self, state: dict[str, Any], lost: Collection[int]) -> list[list[Info] | None]:
        blanks, structure = jax.tree.flatten(self._unused)
        stored = state.get("lanes", ())
        leaves = [
            jax.random.wrap_key_data(array, impl=jax.random.key_impl(blank)) if is_key(blank) else array
            for array, blank in zip(stored, blanks, strict=False)
        ]
        if len(stored) != len(blanks) or any(a.shape != b.shape for a, b in zip(leaves, blanks, strict=True)):
            raise PacelineError(
                f"{self.copies.source.name} has another state than the run's. Pass the run's environment."
            )
        self.lanes = jax.tree.unflatten(structure, leaves)
        self._episodes, self._started, self._episode_infos = state["episodes"]
        for call in state["calls"]:
            self.call(*call)
        self.abandon(lost)
        return [None if lane in lost else infos.copy() for lane, infos in enumerate(self._episode_infos)]

    def call(self, method: str, args: tuple) -> list[Any]:
        """The method may change the object, so all is compiled again."""
        if not hasattr(self.copies.env, method):
            raise self.copies.source.lacks(method)
        result = getattr(self.copies.env, method)(*copy.deepcopy(args))
        self._calls.append((method, copy.deepcopy(args)))
        self._trace()
        return [result] * self.copies.count

    def _trace(self) -> None:
        with self.tracing():
            self.stepper = stepper = Stepper(self.copies.env, self.actor.spaces, self.copies.count)
            if stepper.steps_give_masks and self.copies.expects_no_mask:
                raise MisfitError(LATE_MASK)

        def play(leaves: list[Any], lanes: Lanes, quota: Quota, structure: Any, explore: bool) -> tuple[Any, ...]:
            policy = jax.tree.unflatten(structure, leaves)
            lanes, left, played = stepper.play(policy, lanes, quota, self._length, explore, self.actor.log_probs)
            if not self.copies.keep_infos:
                played = played._replace(info={}, reset_info={})
            if not self._keep_rows:
                flags = played.trajectory._replace(observation=None, action=None, next_observation=None)
                played = Played(flags, None, None, None, None, played.t, played.total, {}, {})
            return lanes, left, played

        self._play = jit(play, self.actor.size, static_argnums=(3, 4))

    def _rows(self, played: Played) -> np.ndarray:
        spaces, steps, real = self.actor.spaces, played.trajectory, played.trajectory.valid
        starts = steps.first & real
        numbers = np.where(starts, self._started + starts.cumsum().reshape(starts.shape) - 1, self._episodes)
        numbers = np.maximum.accumulate(numbers)
        self._episodes, self._started = numbers[-1], self._started + int(starts.sum())

        rows = np.zeros(real.sum(), self._dtype)
        trees = {name: (spaces.observations, getattr(played, name)) for name in ("observation", "next_observation")}
        views = zip(view_columns(spaces), (steps.observation, steps.next_observation), strict=True)
        trees |= {name: (spaces.view.layout, tree) for name, tree in views}
        trees |= {"action": (spaces.actions, played.action), "unit_action": (spaces.actions, steps.action)}
        for name in trees.keys() & set(self._dtype.names or ()):
            for path, _ in trees[name][0].leaves:
                field(rows[name], path)[...] = branch(trees[name][1], path)[real]
        columns = {"reward": steps.reward, "return": played.total, "t": played.t, "episode": numbers}
        for name, values in (columns | {"terminated": steps.terminated, "truncated": steps.truncated}).items():
            rows[name] = values[real]
        rows["lane"], rows["log_prob"] = real.nonzero()[1], np.nan if played.log_prob is None else played.log_prob[real]
        return rows

    def _add_infos(self, played: Played, rows: np.ndarray, sample: Sample) -> None:
        def at(infos: Info, place: tuple[int, ...]) -> Info:
            return jax.tree.map(lambda column: column[place].copy(), infos) if infos else {}

        places = map(tuple, np.argwhere(played.trajectory.valid).tolist())
        for place, t, episode in zip(places, rows["t"].tolist(), rows["episode"].tolist(), strict=True):
            if t == 0:
                sample.reset_infos[episode] = at(played.reset_info, place)
                self._episode_infos[place[1]] = [sample.reset_infos[episode]]
            sample.infos.append(at(played.info, place))
            self._episode_infos[place[1]].append(sample.infos[-1])


class Hosted(gymnasium.Env):
    """A compiled environment that is stepped from Python, for an agent that cannot be compiled."""

    def __init__(self, env: CompiledEnv) -> None:
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self._reset = jax.jit(lambda bits: env.reset(env_key(bits)))
        self._step = jax.jit(lambda bits, *rest: env.step(env_key(bits), *rest))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        super().reset(seed=seed)
        self._state, *result = self._reset(self._bits())
        return tuple(jax.device_get(result))

    def step(self, action: Any) -> Any:
        self._state, *result = self._step(self._bits(), self._state, action)
        return tuple(jax.device_get(result))

    def _bits(self) -> np.ndarray:
        return self.np_random.integers(2**32, size=2, dtype=np.uint32)
