"""Copies of one environment, stepped in this process. All that they return is checked and copied."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from paceline.data.layout import MisfitError, pack_reward
from paceline.data.spaces import Spaces
from paceline.envs.source import EnvSource
from paceline.errors import PacelineError

MOST_COPIES = 65_536
# Past these, resuming an episode by replaying it would cost too much memory or time, so it is cut.
MOST_REPLAYED_STEPS, MOST_REPLAYED_STEPS_IN_ALL, MOST_REPLAY_SECONDS = 30_000, 2_000_000, 60

Info = dict[str, Any]
Call = tuple[str, tuple]


class Script(NamedTuple):
    """What it takes to play a copy's current episode again."""

    generator: dict[str, Any] | None  # As it was before the reset; None in the first episode, which is seeded.
    actions: list[Any]
    calls: list[int]  # For each `call` during the episode, how many actions came before it.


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
        self._longest_script = min(MOST_REPLAYED_STEPS, MOST_REPLAYED_STEPS_IN_ALL // count)
        self._observations = self.spaces.observations.zeros(count)
        self.seed(range(count))

    def seed(self, seeds: Sequence[int]) -> None:
        """Starts over: each copy's next reset gets its seed."""
        self._seeds = [seed % 2**31 for seed in seeds]  # Many simulators take no more than a C int.
        self._scripts = [Script(None, [], []) for _ in self.envs]
        self._taken = [0] * self.count
        self.calls: list[Call] = []
        self._calls_applied = 0

    def reset(self, index: int) -> tuple[Any, Info]:
        try:
            result = self.envs[index].reset(seed=None if self._scripts[index].generator else self._seeds[index])
            if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
                raise MisfitError(f"reset must return (observation, info), but returned {result!r:.80}")
            return self.spaces.observations.pack(result[0]), _snapshot(result[1]) if self.keep_infos else {}
        except Exception as error:
            self._locate(error, index, f"at the reset after step {self._taken[index]}")
            raise

    def step(self, indices: Sequence[int], actions: np.ndarray) -> Steps:
        """Steps the given copies. The observations returned are overwritten by the next call."""
        rewards, terminated, truncated, infos = [], [], [], []
        observations, pack = self._observations[: len(indices)], self.spaces.observations.pack
        envs, scripts, taken, longest = self.envs, self._scripts, self._taken, self._longest_script
        # An environment may write into the action that it is given.
        given = map(self.spaces.actions.unpack, actions) if self.spaces.actions.nested else actions.copy()
        try:
            for row, (index, action, kept) in enumerate(zip(indices, given, actions, strict=True)):
                taken[index] += 1
                result = envs[index].step(action)
                try:
                    observation, reward, ended, cut, info = result
                    terminated.append(bool(ended))
                    truncated.append(bool(cut))
                except (TypeError, ValueError):
                    raise MisfitError(
                        "step must return (observation, reward, terminated, truncated, info), "
                        f"with one truth value for each flag, but returned {result!r:.200}"
                    ) from None
                observations[row] = pack(observation)
                rewards.append(pack_reward(reward))
                if self.keep_infos:
                    infos.append(_snapshot(info))
                if len(played := scripts[index].actions) < longest:
                    played.append(kept)
        except Exception as error:
            self._locate(error, index, f"at step {taken[index]}")
            raise
        return Steps(rewards, observations, terminated, truncated, infos)

    def end_episode(self, index: int) -> None:
        self._scripts[index] = Script(dict(self.envs[index].unwrapped.np_random.bit_generator.state), [], [])

    def call(self, method: str, args: tuple) -> list[Any]:
        """Calls a method of every copy, or of one of its wrappers."""
        if not self.envs[0].has_wrapper_attr(method):
            raise PacelineError(f"{self.source.name} has no method {method!r}. Check the spelling.")
        results = [env.get_wrapper_attr(method)(*args) for env in self.envs]
        self.calls.append((method, args))
        self._calls_applied += 1
        for script in self._scripts:
            if script.actions:
                script.calls.append(len(script.actions))
        return results

    def mark(self) -> Any:
        """A point that `rewind` can go back to, cheap enough to take at every round."""
        return [(script, len(script.actions)) for script in self._scripts], self._taken.copy()

    def rewind(self, mark: Any) -> None:
        """Goes back in the books alone. `replay` must then bring the environments into line."""
        self._scripts = [script._replace(actions=script.actions[:length]) for script, length in mark[0]]
        self._taken = mark[1]

    def state(self) -> dict[str, Any]:
        scripts = [[script.generator, np.array(script.actions), script.calls] for script in self._scripts]
        return {"scripts": scripts, "taken": self._taken, "calls": self.calls}

    def restore(self, state: dict[str, Any]) -> None:
        """Takes up stored books. `replay` must then bring the environments into line."""
        self._scripts = [Script(generator, list(actions), calls) for generator, actions, calls in state["scripts"]]
        self._taken, self.calls = state["taken"], state["calls"]

    def replay(self, observations: np.ndarray, returns: np.ndarray) -> list[list[Info] | None]:
        """Makes the environments anew and plays each episode in progress again.

        Gives each copy's infos, or None where it did not arrive at the given observation and return.
        """
        if self._calls_applied or any(self._taken):
            self.remake()
        deadline, taken = time.monotonic() + MOST_REPLAY_SECONDS, self._taken.copy()
        infos = [self._replay(index, observations[index], returns[index], deadline) for index in range(self.count)]
        self._taken, self._calls_applied = taken, len(self.calls)
        return infos

    def remake(self) -> None:
        """New environments, since a seed alone does not undo all that an environment may remember."""
        self.close()
        self.envs = [self.source.make() for _ in self.envs]

    def close(self) -> None:
        if not self.source.ready_made:
            for env in self.envs:
                env.close()

    def _replay(self, index: int, expected: Any, expected_return: float, deadline: float) -> list[Info] | None:
        env, script = self.envs[index], self._scripts[index]
        earlier = len(self.calls) - len(script.calls)
        waiting = list(zip(script.calls, self.calls[earlier:], strict=True))
        if script.generator:
            env.reset(seed=self._seeds[index])
        for method, args in self.calls[:earlier]:
            env.get_wrapper_attr(method)(*args)
        if script.generator:
            env.unwrapped.np_random.bit_generator.state = script.generator
        if not script.actions:
            return []

        actions, infos, total = np.array(script.actions), [self.reset(index)[1]], 0.0
        script.actions.clear()
        same = len(actions) < self._longest_script
        while same and len(script.actions) < len(actions):
            while waiting and waiting[0][0] == len(script.actions):
                method, args = waiting.pop(0)[1]
                env.get_wrapper_attr(method)(*args)
            steps = self.step([index], actions[len(script.actions)][None])
            infos += steps.infos
            total += steps.rewards[0]
            same = not (steps.terminated[0] or steps.truncated[0]) and time.monotonic() < deadline
        for _, (method, args) in waiting:
            env.get_wrapper_attr(method)(*args)
        return infos if same and total == expected_return and np.array_equal(steps.observations[0], expected) else None

    def _locate(self, error: Exception, index: int, when: str) -> None:
        where = f"{self.source.name}, copy {index}, {when}"
        if isinstance(error, MisfitError):
            error.args = (f"{where}: {error}. Fix the environment; `paceline check` finds such mistakes.",)
        else:
            error.add_note(f"Raised by {where}.")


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
