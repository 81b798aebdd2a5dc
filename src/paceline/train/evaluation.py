"""Evaluation during training."""

from dataclasses import dataclass
from typing import Any

from paceline.collect.opening import open_copies
from paceline.envs.copies import Placement
from paceline.envs.source import EnvSource
from paceline.errors import PacelineError
from paceline.settings import Settings, setting


@dataclass(frozen=True)
class Evaluation(Settings):
    """Runs before training, and after each round that passes a multiple of `every`, on environments of its own."""

    every: int = setting(..., "steps between evaluations", at_least=1)
    episodes: int = setting(10, "episodes in each evaluation", at_least=1)
    env: Any = setting(None, "another environment to evaluate on")
    env_kwargs: Any = setting(None, "its arguments; with no env, they override the training environment's")
    explore: bool = setting(False, "sample actions as in training")
    opponent: Any = setting(None, "in a game, whom the policy plays: an agent, or 'random'")

    def source(self, training: EnvSource) -> EnvSource:
        if self.env is not None:
            return EnvSource(self.env, self.env_kwargs, training.senses)
        return EnvSource(
            training.env, training.kwargs | EnvSource(training.env, self.env_kwargs).kwargs, training.senses
        )


class Evaluator:
    """The copies to evaluate on. They have as many workers as training, so that a slow or crashing one is no worse."""

    def __init__(self, settings: Evaluation, training: Any, placement: Placement) -> None:
        source = settings.source(training.source)
        usual = min(settings.episodes, training.count)
        workers = min(placement.workers, usual) if source.sendable else 0
        placement = Placement.of(source, None, workers, None, placement.worker_timeout, usual=usual)
        self.settings = settings
        self.copies: Any = open_copies(source, placement, keep_infos=training.keep_infos)
        try:
            if training.first is not None and self.copies.first is training.first:
                raise PacelineError(
                    f"Evaluation needs its own copy of {source.name}. Pass its id, or a function that makes a new one."
                )
            training.spaces.require_match(self.copies.spaces, "The training environment", "the evaluation environment")
        except PacelineError:
            self.copies.close()
            raise

    def due(self, steps: int, last_evaluated: int | None) -> bool:
        return last_evaluated is None or steps >= self.next_due(last_evaluated)

    def next_due(self, steps: int) -> int:
        return (steps // self.settings.every + 1) * self.settings.every
