"""Copies of one environment, stepped in this process. All that they return is checked and copied."""

import copy
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from paceline.data.layout import FLOAT32_MAX, MisfitError, pack_reward
from paceline.data.spaces import Spaces
from paceline.envs.history import History, Start
from paceline.envs.source import EnvSource
from paceline.errors import PacelineError

MOST_COPIES = 65_536

Info = dict[str, Any]


class Steps(NamedTuple):
    """What one step gave, for each copy that took it."""

    rewards: list[float]
    observations: np.ndarray
    terminated: list[bool]
    truncated: list[bool]
    infos: list[Info]


class Copies:
    def __init__(self, source: EnvSource, count: int, *, keep_infos: bool) -> None:
        self.source, self.count, self.keep_infos = source, count, keep_infos
        self.envs = [source.make() for _ in range(count)]
        if len({id(env.unwrapped) for env in self.envs}) < count:
            raise PacelineError(
                f"{count} copies of {source.name} are needed, but they would all be one object. "
                "Pass its id, or a function that makes a new environment at each call."
            )
        self.spaces = Spaces(self.envs[0].observation_space, self.envs[0].action_space)
        for index, env in enumerate(self.envs[1:], 1):
            if (env.observation_space, env.action_space) != (self.spaces.observation, self.spaces.action):
                self.spaces.require_match(Spaces(env.observation_space, env.action_space), "Copy 0", f"copy {index}")
        self.has_time_limit = _has_time_limit(self.envs[0])
        self._observations = self.spaces.observations.zeros(count)
        self._plain_dtype = self._observations.dtype if self._observations.dtype in (np.float32, np.float64) else None
        self.seed(range(count))

    def seed(self, seeds: Sequence[int]) -> None:
        """Starts over: each copy's next reset gets its seed."""
        self.seeds = [seed % 2**31 for seed in seeds]  # Many simulators take no more than a C int.
        self.history = History(self.count)

    def reset(self, index: int) -> tuple[Any, Info]:
        env, taken = self.envs[index], self.history.taken[index]
        self.history.starts[index] = Start(getattr(generator_of(env), "state", None) if taken else None, taken)
        try:
            result = env.reset(seed=None if taken else self.seeds[index])
            if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
                raise MisfitError(f"reset must return (observation, info), but returned {result!r:.80}")
            return self.spaces.observations.pack(result[0]), _snapshot(result[1]) if self.keep_infos else {}
        except Exception as error:
            self._locate(error, index, f"at the reset after step {taken}")
            raise

    def step(self, indices: Sequence[int], actions: np.ndarray) -> Steps:
        """Steps the given copies. The observations returned are overwritten by the next call."""
        self.history.stepping(indices, actions)
        layout, envs, taken = self.spaces.observations, self.envs, self.history.taken
        rewards, terminated, truncated, infos = [], [], [], []
        observations = self._observations[: len(indices)]
        # This loop is the hottest in the library. Plain float arrays are checked for NaN all at once, after it.
        shape, dtype = observations.shape[1:], self._plain_dtype
        # An environment may write into the action that it is given.
        given = (
            actions.copy() if self.spaces.actions.rows_are_values else list(map(self.spaces.actions.unpack, actions))
        )
        try:
            for row, index in enumerate(indices):
                taken[index] += 1
                result = envs[index].step(given[row])
                try:
                    observation, reward, ended, cut, info = result
                    terminated.append(bool(ended))
                    truncated.append(bool(cut))
                except (TypeError, ValueError):
                    raise MisfitError(
                        "step must return (observation, reward, terminated, truncated, info), "
                        f"with one truth value for each flag, but returned {result!r:.200}"
                    ) from None
                plain = type(observation) is np.ndarray and observation.dtype is dtype and observation.shape == shape
                observations[row] = observation if plain else layout.pack(observation)
                rewards.append(reward if isinstance(reward, float) else pack_reward(reward))
                if self.keep_infos:
                    infos.append(_snapshot(info))
            size = math.hypot(*rewards) + (0 if dtype is None else float(np.vdot(observations, observations)))
            if not size < FLOAT32_MAX:
                for row, index in enumerate(indices):  # noqa: B007 - `index` names the copy in the error.
                    layout.pack(observations[row])
                    pack_reward(rewards[row])
        except Exception as error:
            self._locate(error, index, f"at step {taken[index]}")
            raise
        return Steps(rewards, observations, terminated, truncated, infos)

    def call(self, method: str, args: tuple) -> list[Any]:
        """Calls a method of every copy, or of one of its wrappers."""
        if not self.envs[0].has_wrapper_attr(method):
            raise PacelineError(f"{self.source.name} has no method {method!r}. Check the spelling.")
        results = [self.call_one(index, method, args) for index in range(self.count)]
        self.history.called(method, copy.deepcopy(args))
        return results

    def call_one(self, index: int, method: str, args: tuple) -> Any:
        return self.envs[index].get_wrapper_attr(method)(*copy.deepcopy(args))

    def remake(self) -> None:
        """New environments, since a seed alone does not undo all that an environment may remember."""
        self.close()
        self.envs = [self.source.make() for _ in self.envs]

    def close(self) -> None:
        if not self.source.ready_made:
            for env in self.envs:
                env.close()

    def _locate(self, error: Exception, index: int, when: str) -> None:
        where = f"{self.source.name}, copy {index}, {when}"
        if isinstance(error, MisfitError):
            error.args = (f"{where}: {error}. Fix the environment; `paceline check` finds such mistakes.",)
        else:
            error.add_note(f"Raised by {where}.")


def generator_of(env: gymnasium.Env) -> Any:
    """The source of `np_random`'s bits, whether that is a Generator or the older RandomState."""
    return getattr(env.unwrapped.np_random, "_bit_generator", None)


def _has_time_limit(env: Any) -> bool:
    return isinstance(env, gymnasium.wrappers.TimeLimit) or (
        isinstance(env, gymnasium.Wrapper) and _has_time_limit(env.env)
    )


def _snapshot(value: Any) -> Any:
    """A copy that an environment cannot change by writing into its own dicts, lists and arrays."""
    if isinstance(value, dict):
        return {key: _snapshot(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_snapshot, value))
    return value.copy() if isinstance(value, np.ndarray | set) else value
