"""A run's `config.json`: what it says, which changes make it another run, and the way back to arguments."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from paceline.algorithms.base import Algorithm
from paceline.algorithms.registry import algorithm_from_json, algorithm_to_json, default_settings, require_algorithm
from paceline.collect.callback import Hooks
from paceline.collect.sampler import BatchMode
from paceline.envs.copies import Placement
from paceline.envs.source import EnvSource
from paceline.errors import PacelineError, name_of, refuse_unknown
from paceline.settings import fields_of
from paceline.train.evaluation import Evaluation
from paceline.train.folder import Checkpoints
from paceline.train.loggers import Logger


@dataclass(frozen=True)
class RunConfig:
    """A trainer's arguments, checked."""

    algorithm: Algorithm
    source: EnvSource
    placement: Placement
    seed: int
    batch_mode: BatchMode
    evaluation: Evaluation | None
    checkpoints: Checkpoints
    hooks: Hooks
    loggers: list[str | Logger]

    def __post_init__(self) -> None:
        if not isinstance(self.evaluation, Evaluation | None):
            raise PacelineError(f"evaluation must be like Evaluation(every=10_000), got {self.evaluation!r}.")
        if not isinstance(self.checkpoints, Checkpoints):
            raise PacelineError(f"checkpoints must be like Checkpoints(every_seconds=60), got {self.checkpoints!r}.")

    def to_json(self) -> dict[str, Any]:
        evaluation = None
        if settings := self.evaluation:
            own = settings.source(self.source).to_json() if settings.env is not None or settings.env_kwargs else None
            evaluation = {
                "every": settings.every,
                "episodes": settings.episodes,
                "explore": settings.explore,
                "env": own,
            }
        return {
            "algorithm": algorithm_to_json(self.algorithm),
            "env": self.source.to_json(),
            **asdict(self.placement),
            "seed": self.seed,
            "batch_mode": self.batch_mode,
            "evaluation": evaluation,
            "checkpoints": asdict(self.checkpoints),
            "callbacks": [name_of(callback) for callback in self.hooks.callbacks],
            "loggers": [each if isinstance(each, str) else {"object": name_of(each)} for each in self.loggers],
        }

    def require_same_run(self, stored: Mapping[str, Any], out: Path, *, overriding: bool) -> None:
        starting, ours = getattr(self.algorithm, "STARTING_VALUES", ()), self.to_json()
        with reading(out):
            settings = default_settings(self.algorithm) | stored["algorithm"]["settings"]
            stored = {**stored, "algorithm": stored["algorithm"] | {"settings": settings}}
            then, now = _identity(stored, starting, overriding), _identity(ours, starting, overriding)
            missing = list(stored["callbacks"])
        if changed := [key for key in then | now if then.get(key) != now.get(key)]:
            key = changed[0]
            fixed = overriding or key in _identity(stored, starting, overriding=True)
            raise PacelineError(
                f"{out} holds another run: its {key} is {then.get(key)}, not {now.get(key)}. Choose another out"
                + (
                    ", or keep it as it was."
                    if fixed
                    else ", or change it on purpose with Trainer.resume or `paceline resume`."
                )
            )
        for callback in self.hooks.callbacks:
            if name_of(callback) in missing:
                missing.remove(name_of(callback))
        if missing:
            raise PacelineError(
                f"The run in {out} had the callback {missing[0]}, and files never import code. "
                "Pass it again: in callbacks= in Python, or with --callback module:name."
            )


def resume_arguments(stored: Mapping[str, Any], out: Path, env: Any, overrides: dict[str, Any]) -> dict[str, Any]:
    """`Trainer` arguments for the stored run. `overrides` may name the trainer's or the algorithm's settings."""
    owner = f"The run in {out}"
    with reading(out):
        algorithm: Any = overrides.pop("algorithm", None) or algorithm_from_json(stored["algorithm"], owner, overrides)
        require_algorithm(algorithm)
        source = EnvSource.from_json(stored["env"], owner, env, overrides.pop("env_kwargs", None))
        arguments = {key: stored[key] for key in ("envs", "seed", "batch_mode", "loggers")}
        arguments |= {key: stored.get(key, usual) for key, usual in asdict(Placement(stored["envs"])).items()}
        if overrides.get("workers") in (0, "0"):
            arguments["wait_for"] = None
        arguments |= {"checkpoints": Checkpoints(**stored["checkpoints"]), "callbacks": None, "evaluation": None}
        if "evaluation" not in overrides:
            arguments["evaluation"] = stored_evaluation(stored, env, owner)
        if "loggers" not in overrides and (own := [each for each in stored["loggers"] if not isinstance(each, str)]):
            raise PacelineError(f"{owner} had your own logger, {own[0]['object']}. Pass loggers= again.")
    names = fields_of(algorithm)
    refuse_unknown(overrides, [*arguments, *names], "setting")
    if settings := {name: overrides.pop(name) for name in names if name in overrides}:
        algorithm = replace(algorithm, **settings)
    return arguments | overrides | {"algorithm": algorithm, "env": source.env, "env_kwargs": source.kwargs}


def stored_evaluation(stored: Mapping[str, Any], env: Any, owner: str) -> Evaluation | None:
    """`env` is the training environment, if it was passed again."""
    if stored["evaluation"] is None:
        return None
    settings = dict(stored["evaluation"])
    if own := settings.pop("env"):
        shared = env if env is not None and EnvSource(env).is_named(own["name"]) else None
        if (own["id"] is None and shared is None) or own["object_kwargs"]:
            raise PacelineError(f"{owner} was evaluated on your own {own['name']}. Pass evaluation= again.")
        source = EnvSource.from_json(own, owner, shared, None)
        settings |= {"env": source.env, "env_kwargs": source.kwargs}
    return Evaluation(**settings)


def _identity(config: Mapping[str, Any], starting: tuple[str, ...], overriding: bool) -> dict[str, Any]:
    # A function's name says little, so only ids are compared. The spaces are compared with the checkpoint's.
    fixed = {"algorithm": config["algorithm"]["name"], "seed": config["seed"], "envs": config["envs"]}
    fixed |= {name: config["algorithm"]["settings"].get(name) for name in starting}
    if overriding:
        return fixed
    environment = {"env": config["env"]["id"] or "your own", "env_kwargs": config["env"]["kwargs"]}
    return fixed | environment | {"batch_mode": config["batch_mode"]} | config["algorithm"]["settings"]


@contextmanager
def reading(out: Path) -> Iterator[None]:
    """Names the config as the cause where it lacks what is asked of it."""
    try:
        yield
    except (KeyError, TypeError, AttributeError) as error:
        raise PacelineError(f"{out / 'config.json'} is damaged ({error!r}). Restore it.") from error
