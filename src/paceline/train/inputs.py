"""Checks that a run has something to learn from and to be judged by, and reads its logs."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from paceline.envs.source import EnvSource
from paceline.errors import PacelineError, name_of
from paceline.formats.dataset import Dataset
from paceline.formats.reading import load_logs
from paceline.ope.estimate import listed_estimators
from paceline.policy.agent import Agent
from paceline.train.evaluation import Evaluation
from paceline.train.feed import Feed, read_feed


def checked_inputs(
    algorithm: Any, source: EnvSource | None, data: Any, init: Agent | None, evaluation: Any
) -> tuple[Feed | None, Any]:
    """The evaluation comes back with its data read."""
    if not isinstance(evaluation, Evaluation | None):
        raise PacelineError(f"evaluation must be like Evaluation(every=10_000), got {evaluation!r}.")
    if data is not None and isinstance(algorithm, Mapping):
        raise PacelineError("data is for one algorithm, not a dict of policies.")
    for each in algorithm.values() if isinstance(algorithm, Mapping) else [algorithm]:
        if data is None and init is None and getattr(getattr(each, "needs", None), "logged", False):
            raise PacelineError(f"{name_of(each)} learns from logs. Pass data= (--data), or a policy to tune as init=.")
    met = evaluation.source(None, algorithm.needs.senses) if evaluation and data is not None and not source else source
    feed = None if data is None else read_feed(data, met, init)
    if feed and algorithm.needs.demonstrations:
        if feed.env_share:
            raise PacelineError(
                f"{name_of(algorithm)}'s data are its demonstrations, and it always collects. Leave env out of them."
            )
        feed = replace(feed, demonstrates=True)
    if source is None and (feed is None or feed.collects):
        raise PacelineError("An environment is needed to collect from. Pass one, or learn from logs alone with data=.")
    if evaluation is None:
        return feed, None
    if not (met or evaluation.estimates):
        raise PacelineError("An evaluation needs an environment to play in, or data and estimators. Give it either.")
    if evaluation.data is not None and not isinstance(evaluation.data, Dataset):
        table = feed.described.table if feed else init.table if init else None
        evaluation = replace(evaluation, data=load_logs(evaluation.data, {}, None, None, table))
    return feed, replace(evaluation, estimators=listed_estimators(evaluation.estimators))
