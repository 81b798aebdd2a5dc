"""Many seeds of one compiled environment, trained side by side with `vmap`."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from os import PathLike
from typing import Any

from paceline.algorithms.base import Algorithm
from paceline.data.report import Report
from paceline.envs.source import EnvLike, EnvSource
from paceline.errors import PacelineError
from paceline.policy.agent import Agent
from paceline.settings import checked
from paceline.train.evaluation import Evaluation
from paceline.train.folder import Checkpoints
from paceline.train.fused import Fused
from paceline.train.loggers import Logger
from paceline.train.signals import Signals
from paceline.train.trainer import Trainer

MOST_SEEDS = 1_024


@dataclass(frozen=True)
class SeedRun:
    seed: int
    agent: Agent
    reports: list[Report]  # One for each round of this call.
    best_score: float | None


class _Keeper(Logger):
    def __init__(self) -> None:
        self.reports: list[Report] = []

    def write(self, report: Report) -> None:
        self.reports.append(report)


def train_seeds(
    algorithm: Algorithm,
    env: EnvLike,
    seeds: int | Iterable[int],
    steps: int,
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    envs: int | None = None,
    out: str | PathLike[str] | None = None,
    resume: bool = False,
    checkpoints: Checkpoints | None = None,
    evaluation: Evaluation | None = None,
) -> list[SeedRun]:
    """`seeds` lists them, or counts them from 0. Each is a run of its own, in `out/seed-N`."""
    if isinstance(seeds, str) or not isinstance(seeds, Iterable):
        seeds = range(checked("seeds", seeds, int, at_least=1, at_most=MOST_SEEDS))
    numbers, steps = checked("seeds", seeds, tuple[int, ...], at_least=0), checked("steps", steps, int, at_least=0)
    if not 0 < len(set(numbers)) == len(numbers) <= MOST_SEEDS:
        raise PacelineError(f"seeds must be 1 to {MOST_SEEDS:,} different numbers, got {seeds!r:.80}.")
    if (source := EnvSource(env, env_kwargs)).kind != "compiled":
        raise PacelineError(
            f"train_seeds needs a compiled environment, such as gymnax/CartPole-v1. "
            f"For {source.name}, make a Trainer for each seed."
        )
    if evaluation and evaluation.parallel:
        raise PacelineError("train_seeds evaluates between its rounds. Leave out parallel.")
    shared: Any = {"env_kwargs": env_kwargs, "envs": envs, "resume": resume, "checkpoints": checkpoints}
    with ExitStack() as stack:
        trainers, keepers = [], [_Keeper() for _ in numbers]
        for seed, keeper in zip(numbers, keepers, strict=True):
            folder = None if out is None else f"{out}/seed-{seed}"
            trainer = Trainer(algorithm, env, seed=seed, out=folder, evaluation=evaluation, loggers=[], **shared)
            trainers.append(stack.enter_context(trainer))
            trainer._output.add_logger(keeper)
            trainer._progress.share_evaluation(trainers[0]._progress)
        _train(trainers, steps, stack)
    return [SeedRun(t.config.seed, t.agent, k.reports, t.best_score) for t, k in zip(trainers, keepers, strict=True)]


def _train(trainers: list[Trainer], steps: int, stack: ExitStack) -> None:
    """Each trainer's own loop evaluates, logs and saves. The rounds that it reports were run here."""
    signals, fused = stack.enter_context(Signals()), Fused()
    loops = {
        trainer._progress: stack.enter_context(closing(trainer._run(steps, None, until=None))) for trainer in trainers
    }
    due = list(loops)
    while True:
        for progress in due:
            next(loops[progress])
        signals.allow()
        signals.hold()
        if (least := min(progress.report.steps for progress in loops)) >= steps:
            return
        # After a crash some may be ahead, and wait for the rest.
        due = [progress for progress in loops if progress.report.steps == least]
        ahead = [progress.report.steps for progress in loops if progress.report.steps > least]
        due[0].run_fused(due, fused, min([steps, *ahead]))
