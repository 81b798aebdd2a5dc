"""Evaluation during training."""

from dataclasses import dataclass
from typing import Any

from paceline.collect.sampler import Sample, Sampler
from paceline.envs.copies import Copies
from paceline.envs.source import EnvSource
from paceline.errors import PacelineError
from paceline.policy.acting import PolicyActor
from paceline.policy.policy import Policy
from paceline.settings import Settings, setting


@dataclass(frozen=True)
class Evaluation(Settings):
    """Runs before training, and after each round that passes a multiple of `every`, on environments of its own."""

    every: int = setting(..., "steps between evaluations", at_least=1)
    episodes: int = setting(10, "episodes in each evaluation", at_least=1)
    env: Any = setting(None, "another environment to evaluate on")
    env_kwargs: Any = setting(None, "its arguments; with no env, they override the training environment's")
    explore: bool = setting(False, "sample actions as in training")

    def source(self, training: EnvSource) -> EnvSource:
        if self.env is not None:
            return EnvSource(self.env, self.env_kwargs)
        return EnvSource(training.env, training.kwargs | EnvSource(training.env, self.env_kwargs).kwargs)


class Evaluator:
    def __init__(self, settings: Evaluation, training: Copies, policy: Policy, seed: int) -> None:
        source = settings.source(training.source)
        lanes = 1 if source.ready_made else min(settings.episodes, training.count)
        self.settings, self._seed = settings, seed
        self.copies = Copies(source, lanes, keep_infos=training.keep_infos)
        if self.copies.envs[0].unwrapped is training.envs[0].unwrapped:
            raise PacelineError(
                f"Evaluation needs its own copy of {source.name}. Pass its id, or a function that makes a new one."
            )
        training.spaces.require_match(self.copies.spaces, "The training environment", "the evaluation environment")
        self._actor = PolicyActor(policy, lanes, explore=settings.explore, log_probs=training.keep_infos)
        self._sampler = Sampler(self.copies, self._actor, "complete_episodes", keep_rows=training.keep_infos)

    def due(self, steps: int, last_evaluated: int | None) -> bool:
        return last_evaluated is None or steps // self.settings.every > last_evaluated // self.settings.every

    def play(self, policy: Policy, steps: int) -> Sample:
        """Seeded by the step, so that it needs no state and `best` is not fitted to one set of episodes."""
        self._actor.set_policy(policy)
        self._sampler.seed(self._seed, "evaluate", steps)
        return self._sampler.sample(self.settings.episodes, "episodes")
