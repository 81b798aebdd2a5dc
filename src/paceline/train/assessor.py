"""Runs an evaluation's off-policy estimators."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from paceline.data.estimate import Estimate
from paceline.data.seeds import stream
from paceline.errors import PacelineError, log
from paceline.formats.dataset import Dataset
from paceline.ope.estimate import checked_estimators, estimate, for_target, usable
from paceline.ope.targets import is_deterministic
from paceline.policy.agent import Agent
from paceline.train.evaluation import Evaluation
from paceline.train.recording import Keeping


class Assessor:
    """On the evaluation's own data, or else on the episodes in `recent`, which it then drops."""

    def __init__(self, settings: Evaluation, agent: Agent, recent: Keeping | None, seed: int) -> None:
        self._settings, self._recent, self._seed, self._said = settings, recent, seed, False
        if settings.data is None and recent is None:
            raise PacelineError(
                "With no episodes being collected, estimators need logs that are not trained on. "
                "Pass a part from Dataset.split as Evaluation(data=...), or use --holdout 0.2."
            )
        self._data: Dataset | None = None if settings.data is None else for_target(settings.data, agent)
        has_log_probs = self._data is None or self._data.has_log_probs
        usual = "wdr" if has_log_probs and not is_deterministic(agent.policy, settings.explore) else "dm"
        self._estimators = usable(checked_estimators(settings.estimators or usual), has_log_probs)

    def assessing(self, agent: Agent, steps: int) -> Callable[[], Mapping[str, Estimate]] | None:
        """The work to do, which any thread can. Call `forget` once it has been begun."""
        if not (data := self._recent.dataset() if self._recent else self._data):
            return None
        options: Any = {"gamma": self._settings.gamma, "explore": self._settings.explore}
        return partial(
            estimate, agent, data, estimators=self._estimators, seed=stream(self._seed, "assess", steps), **options
        )

    def forget(self) -> None:
        if self._recent:
            self._recent.clear()

    def score(self, estimates: Mapping[str, Estimate] | None, *, has_best: bool) -> float | None:
        """The first estimator's value, if that is reliable."""
        first = estimates and estimates[name := self._estimators[0].name]
        if first and not (first.reliable or has_best or self._said):
            self._said = True
            log.warning(f"The {name} estimate is not reliable. {first.reason} Until one is, the policy best is last.")
        return first.value if first and first.reliable else None
