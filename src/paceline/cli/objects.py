"""Turns the text of flags and config files into the API's objects."""

import dataclasses
from typing import Any, get_args

from paceline.algorithms.registry import algorithm_class
from paceline.cli.config_file import table
from paceline.cli.flags import OWN_PARTS
from paceline.data.preprocess import Preprocess
from paceline.envs.source import import_name
from paceline.errors import PacelineError, refuse_unknown
from paceline.policy.agent import Agent, load
from paceline.settings import Code, checked, fields_of, hints
from paceline.train.evaluation import Evaluation
from paceline.train.folder import Checkpoints

EVALUATE_EVERY = 10_000


def find_algorithm(name: Any) -> Any:
    """A built-in class, or the class or ready-made algorithm that `module:name` names."""
    return import_name(name) if isinstance(name, str) and ":" in name else algorithm_class(name)


def class_of(algorithm: Any) -> type:
    return algorithm if isinstance(algorithm, type) else type(algorithm)


def take_settings(algorithm: Any, options: dict[str, Any], *, imports: bool = True) -> dict[str, Any]:
    """Moves the algorithm's settings out of `options`. Only the user's own words, not a stored run's, may import."""
    kind = class_of(algorithm)
    settings = {name: options.pop(name) for name in fields_of(algorithm) if name in options}
    for name, value in settings.items():
        hint = hints(kind)[name]
        if imports and (hint is Preprocess or Code in get_args(hint)):
            value = imported(value)
        if isinstance(value, list) and value and all(isinstance(item, str) for item in value):
            value = " ".join(value)
        settings[name] = checked(f"{kind.__name__}'s {name}", value, hint)
    return settings


def imported(value: Any) -> Any:
    """With each module:name as the object that it names."""
    if isinstance(value, list):
        return list(map(imported, value))
    return import_name(value) if isinstance(value, str) and ":" in value else value


def make_algorithm(algorithm: Any, settings: dict[str, Any]) -> Any:
    if isinstance(algorithm, type):
        return algorithm(**settings)
    return dataclasses.replace(algorithm, **settings) if settings else algorithm


def own_parts(options: dict[str, Any]) -> dict[str, Any]:
    return {name: imported(options[name]) for name in OWN_PARTS if name in options}


def load_policy(options: dict[str, Any]) -> Agent:
    return load(options["policy"], **own_parts(options))


def make_estimators(names: Any) -> list[Any] | None:
    words = [
        word for name in listed(names) for word in (name.replace(",", " ").split() if isinstance(name, str) else [name])
    ]
    return [found() if isinstance(found, type) else found for found in imported(words)] or None


def make_callbacks(names: Any) -> list[Any]:
    if wrong := [name for name in listed(names) if not (isinstance(name, str) and ":" in name)]:
        raise PacelineError(f"Give a callback as module:name, not {wrong[0]!r}.")
    return [found() if isinstance(found := import_name(name), type) else found for name in listed(names)]


def make_loggers(names: Any, quiet: Any) -> list[Any]:
    others = [name for name in listed(names) if name != "terminal"]
    return others if checked("quiet", quiet, bool) else ["terminal", *others]


def make_evaluation(base: Any, options: dict[str, Any], usual: dict[str, Any]) -> Evaluation | None:
    """`base` is a table of settings, or None or false for no evaluation. The flags in `options` override it."""
    flags = {
        name: options[f"eval_{name}"]
        for name in ("every", "episodes", "estimators", "data", "parallel")
        if f"eval_{name}" in options
    }
    if base in (None, False) and not flags:
        return None
    settings: dict[str, Any] = usual | table(base or {}, "evaluation") | flags
    refuse_unknown(settings, fields_of(Evaluation), "evaluation setting")
    settings["estimators"] = make_estimators(settings.get("estimators"))
    return Evaluation(**settings) if checked("Evaluation's every", settings["every"], int, at_least=0) else None


def make_checkpoints(base: Any, options: dict[str, Any]) -> Checkpoints | None:
    flags = {"every_seconds": options["checkpoint_seconds"]} if "checkpoint_seconds" in options else {}
    settings = table(base or {}, "checkpoints") | flags
    return Checkpoints(**settings) if settings else None


def cluster_arguments(options: dict[str, Any]) -> dict[str, Any]:
    """`cluster` and `learners`, where the options say anything of them."""
    names = {
        "sampler_resources": "sampler",
        "learner_resources": "learner",
        "shards": "shards",
        "cluster_timeout": "timeout",
    }
    flags = {setting: options[name] for name, setting in names.items() if name in options}
    arguments: dict[str, Any] = {name: options[name] for name in ("cluster", "learners") if name in options}
    if isinstance(given := options.get("cluster"), dict):
        arguments["cluster"] = table(given, "cluster") | flags
    elif flags:
        arguments["cluster"] = ({} if given is None else {"address": given}) | flags
    return arguments


def listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
