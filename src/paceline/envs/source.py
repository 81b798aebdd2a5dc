"""Where a run's environments come from: an id, a function or one ready-made environment."""

import importlib
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium

from paceline.errors import PacelineError
from paceline.files.plain import NotPlainError, decode, encode
from paceline.settings import checked

EnvLike = str | Callable[..., gymnasium.Env] | gymnasium.Env

_EXTRAS = {"box2d": "box2d", "mujoco": "mujoco"}


def import_name(reference: str) -> Any:
    """The object that `module:name` names."""
    module = _import_module(reference)
    if not hasattr(module, name := reference.partition(":")[2]):
        raise PacelineError(f"The module {module.__name__} has no {name!r}. Check the spelling of {reference!r}.")
    return getattr(module, name)


def name_of(thing: Any) -> str:
    """What a stored run calls a user's function, class or object. It is shown and compared, never imported."""
    return getattr(thing, "__name__", type(thing).__name__)


class EnvSource:
    def __init__(self, env: EnvLike, kwargs: Mapping[str, Any] | None = None) -> None:
        if not isinstance(env, str | gymnasium.Env) and not callable(env):
            raise PacelineError(
                f"An environment must be a Gymnasium id or a function that makes a gymnasium.Env, got {env!r:.80}."
            )
        if not isinstance(kwargs, Mapping | None):
            raise PacelineError(f"env_kwargs must map names to values, got {kwargs!r:.80}.")
        self.env, self.kwargs = env, dict(kwargs or {})
        self.ready_made = isinstance(env, gymnasium.Env)
        self.name = env if isinstance(env, str) else name_of(getattr(env, "unwrapped", env) if self.ready_made else env)
        if self.ready_made and self.kwargs:
            raise PacelineError("env_kwargs cannot change an environment that is already made. Pass its id or class.")

    def make(self) -> gymnasium.Env:
        if isinstance(self.env, gymnasium.Env):
            return self.env
        env = self._make_by_name(self.env) if isinstance(self.env, str) else self._call(self.env)
        if not isinstance(env, gymnasium.Env):
            raise PacelineError(f"{self.name} gave {env!r:.80}. It must return one gymnasium.Env.")
        for space in ("observation_space", "action_space"):
            if getattr(env, space, None) is None:
                raise PacelineError(f"{self.name} has no {space}. Set it in the environment's __init__.")
        return env

    def is_named(self, name: str) -> bool:
        """Whether a stored name means this environment, given as `module:name` or as the thing itself."""
        return self.name.rpartition(":")[2] == name.rpartition(":")[2] != "<lambda>"

    def to_json(self) -> dict[str, Any]:
        """`id` is set only where the name can be used again without importing anything that it names."""
        kwargs, objects = {}, []
        for key, value in self.kwargs.items():
            try:
                kwargs[key] = encode(value)
            except NotPlainError:
                objects.append(key)
        return {"name": self.name, "id": _plain_id(self.env), "kwargs": kwargs, "object_kwargs": objects}

    @classmethod
    def from_json(
        cls, stored: Mapping[str, Any], owner: str, env: EnvLike | None, kwargs: Mapping[str, Any] | None
    ) -> "EnvSource":
        """The stored environment. What a file cannot hold comes from `env` and `kwargs`, which also override it."""
        if env is None and (env := _plain_id(stored["id"])) is None:
            raise PacelineError(
                f"{owner} used your own environment, {stored['name']}, and files never import code. "
                "Pass it again: as env= in Python, or as the ENV argument of the command."
            )
        if isinstance(env, gymnasium.Env):
            return cls(env, kwargs)
        if missing := [key for key in stored["object_kwargs"] if key not in (kwargs or {})]:
            raise PacelineError(f"{owner} had the env_kwargs {missing}, which a file cannot hold. Pass them again.")
        return cls(env, {key: decode(value) for key, value in stored["kwargs"].items()} | dict(kwargs or {}))

    def _call(self, function: Callable[..., Any]) -> Any:
        try:
            inspect.signature(function).bind(**self.kwargs)
        except TypeError as error:
            raise PacelineError(f"{self.name} cannot be made with the env_kwargs {self.kwargs}: {error}.") from None
        return function(**self.kwargs)

    def _make_by_name(self, name: str) -> Any:
        if ":" in name:
            module, attribute = _import_module(name), name.partition(":")[2]
            # Gymnasium also reads module:id, for a module that registers the id when imported.
            if attribute not in gymnasium.registry and not re.search(r"-v\d+$", attribute):
                return self._call(import_name(f"{module.__name__}:{attribute}"))
        kwargs = {"disable_env_checker": True, **self.kwargs}  # We check every step.
        if (limit := kwargs.get("max_episode_steps")) not in (None, -1):  # To Gymnasium, -1 is no limit.
            kwargs["max_episode_steps"] = checked("max_episode_steps", limit, int, at_least=1)
        try:
            return gymnasium.make(name, **kwargs)
        except gymnasium.error.DependencyNotInstalled as error:
            extra = next((extra for word, extra in _EXTRAS.items() if word in str(error).lower()), None)
            fix = f'Run pip install ".[{extra}]" in the paceline folder.' if extra else str(error)
            raise PacelineError(f"{name} needs a package that is not installed. {fix}") from error
        except ImportError as error:
            raise PacelineError(f"Cannot make the environment {name!r}: {error}") from error
        except gymnasium.error.Error as error:
            raise PacelineError(
                f"Cannot make the environment {name!r}: {error} Give a registered id, or module:name for your own."
            ) from error
        except TypeError as error:
            if not re.search("unexpected keyword|required (positional|keyword)", str(error)):
                raise
            cause = str(error).partition(" was raised from")[0]
            raise PacelineError(f"{name} cannot be made with the env_kwargs {self.kwargs}: {cause}.") from error


def _plain_id(env: Any) -> str | None:
    return env if isinstance(env, str) and ":" not in env else None


def _import_module(reference: str) -> Any:
    name = reference.partition(":")[0]
    if not all(part.isidentifier() for part in name.split(".")) or name.endswith(".py"):
        raise PacelineError(f"{reference!r} is not module:name. For the class Maze in games/maze.py: games.maze:Maze.")
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise PacelineError(
            f"Cannot import {reference!r}: {error}. Run from the folder that holds the module, or install it."
        ) from error
