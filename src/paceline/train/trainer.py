"""`Trainer`: runs rounds, reports them, and leaves a checkpoint however it stops."""

import copy
import inspect
import shlex
import weakref
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping
from os import PathLike
from typing import Any, Literal, Self

from paceline.algorithms.base import Algorithm
from paceline.algorithms.registry import require_algorithm
from paceline.collect.callback import Callback, Hooks
from paceline.collect.sampler import BatchMode
from paceline.data.report import Report
from paceline.envs.copies import WORKER_TIMEOUT, Placement
from paceline.envs.source import EnvLike, EnvSource
from paceline.errors import PacelineError, log
from paceline.files.plain import require_plain
from paceline.policy.agent import Agent
from paceline.settings import checked
from paceline.train.config import RunConfig, resume_arguments
from paceline.train.evaluation import Evaluation
from paceline.train.folder import Checkpoints, RunFolder
from paceline.train.loggers import Logger, list_loggers
from paceline.train.output import Output
from paceline.train.progress import Progress
from paceline.train.signals import Signals

ON_POLICY_COPIES = 8


class Trainer:
    """Trains `algorithm` on `envs` copies of `env`: by default 8, or 1 for an algorithm with replay.

    The copies run in `workers` processes, or in this one. With `wait_for`, each step is of the first that many to be
    ready. A worker that gives no answer in `worker_timeout` seconds is restarted.

    With no `out`, nothing is written. An `out` that holds a run is refused unless `resume` is true, which continues
    the run if it is there and starts it if not.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        env: EnvLike,
        *,
        env_kwargs: Mapping[str, Any] | None = None,
        envs: int | None = None,
        workers: int = 0,
        wait_for: int | None = None,
        worker_timeout: float = WORKER_TIMEOUT,
        seed: int = 0,
        out: str | PathLike[str] | None = None,
        resume: bool | Literal["overriding"] = False,
        checkpoints: Checkpoints | None = None,
        batch_mode: BatchMode = "truncate_episodes",
        evaluation: Evaluation | None = None,
        callbacks: Callback | Iterable[Callback] | None = None,
        loggers: str | Logger | Iterable[str | Logger] | None = None,
    ) -> None:
        require_algorithm(algorithm)
        source, usual = (
            EnvSource(env, env_kwargs, algorithm.needs.senses),
            1 if algorithm.needs.replayed else ON_POLICY_COPIES,
        )
        self.config = config = RunConfig(
            algorithm,
            source,
            Placement.of(source, envs, workers, wait_for, worker_timeout, usual=usual),
            checked("seed", seed, int, at_least=0),
            checked("batch_mode", batch_mode, BatchMode),
            evaluation,
            Checkpoints() if checkpoints is None else checkpoints,
            Hooks(callbacks),
            list_loggers(loggers),
        )
        folder, stored = None if out is None else RunFolder(out), None
        if folder is None and (resume or checkpoints):
            raise PacelineError(f"{'resume' if resume else 'checkpoints'} needs a folder. Set out.")
        if folder and folder.holds_run():
            if not resume:
                raise PacelineError(
                    f"{folder.path} already holds a run. Carry on with resume=True (--resume), or choose another out."
                )
            config.require_same_run(stored := folder.read_config(), folder.path, overriding=resume == "overriding")
        self._first_states = [copy.deepcopy(callback.state()) for callback in config.hooks.callbacks]
        state = None
        if folder and stored:
            with folder.locked():
                state = folder.read_checkpoint()
        self._output, self._progress = Output(config, folder, stored), Progress(config, state)
        self._rounds: weakref.ref[Generator[Report, None, None]] | None = None
        self._closed = False
        self._saved: tuple[int, ...] | None = None
        if folder and state:
            try:
                self._progress.restore(state, str(folder.path))
            except BaseException:
                self._progress.close()
                raise
            self._saved = self._position()

    @classmethod
    def resume(cls, out: str | PathLike[str], env: EnvLike | None = None, **overrides: Any) -> Self:
        """The run in `out`, from its latest checkpoint. Your own environment, algorithm and callbacks are passed again.

        `overrides` may be the trainer's arguments or the algorithm's settings.
        """
        folder = RunFolder(out)
        return cls(**resume_arguments(folder.read_config(), folder.path, env, overrides), out=out, resume="overriding")

    @property
    def steps(self) -> int:
        return self._progress.learning.steps

    @property
    def report(self) -> Report:
        """The latest round's."""
        return self._progress.report

    @property
    def agent(self) -> Agent:
        """A snapshot of the policy as it is now."""
        return self._progress.agent()

    @property
    def best_score(self) -> float | None:
        """The highest mean return of any evaluation so far."""
        return self._output.best_score

    def train(self, steps: int, stop_at: float | None = None) -> Report:
        """Runs whole rounds until the run's total reaches `steps`, or its score reaches `stop_at`."""
        deque(self._start(steps, stop_at, unwatched=True), maxlen=0)
        return self.report

    def iterate(self, steps: int, stop_at: float | None = None) -> Iterator[Report]:
        """As `train`, yielding each round's report. With evaluation, the first is of step 0."""
        return self._start(steps, stop_at, unwatched=False)

    def save(self) -> None:
        """Writes a checkpoint and the policy `last` now."""
        self._require_usable()
        if self._output.folder is None:
            raise PacelineError("This trainer has no folder to save to. Set out, or use trainer.agent.save(path).")
        with Signals(), self._output.writing(self._progress.logged_steps):
            self._save()

    def reset(self) -> None:
        """Goes back to the state before training. What was written moves to the subfolder `before-reset-N`."""
        self.close()
        if (folder := self._output.folder) and folder.holds_run():
            with folder.locked():
                folder.set_aside()
        for callback, state in zip(self.config.hooks.callbacks, self._first_states, strict=True):
            callback.restore(copy.deepcopy(state))
        self._output, self._progress = Output(self.config, folder), Progress(self.config)
        self._closed, self._saved = False, None

    def call_envs(self, method: str, *args: Any) -> list[Any]:
        """Calls a method of each training environment, and gives the results. Resume makes the call again."""
        self._require_usable()
        if self._output.folder:
            require_plain(args, f"The arguments of {method}")
        self._saved = None
        return self._progress.sampler.call(method, args)

    def close(self) -> None:
        """Closes the environments and loggers. `agent` stays available."""
        if not self._closed:
            self._stop_iterating()
            self._closed = True
            self._output.close()
            self._progress.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self, steps: int, stop_at: float | None, *, unwatched: bool) -> Iterator[Report]:
        self._require_usable()
        steps, stop_at = checked("steps", steps, int, at_least=0), checked("stop_at", stop_at, float | None)
        # Rounds can share a compiled call only where nothing could look at the trainer, or stop it, between them.
        ahead = unwatched and not self.config.hooks["on_train_result"] and (stop_at is None or self.config.evaluation)
        rounds = self._run(steps, stop_at, until=steps if ahead else 0)
        self._stop_iterating()
        self._rounds = weakref.ref(rounds)
        return rounds

    def _run(self, steps: int, stop_at: float | None, *, until: int | None) -> Generator[Report, None, None]:
        """`until` is for `run_round`. If it is None, the caller runs the rounds, each time that this yields."""
        progress, output = self._progress, self._output
        goal = {"steps": steps, "stop_at": stop_at}
        with (
            Signals(self._end_if_suspended) as signals,
            output.writing(progress.logged_steps, goal),
            output.showing(self.steps, steps),
        ):
            try:
                if output.folder and not output.folder.checkpoints():
                    self._save()
                while True:
                    while (unreported := progress.unreported) or until is None:
                        if unreported:
                            self._report(signals)
                        signals.allow()
                        yield progress.report
                        signals.hold()
                    reached = stop_at is not None and progress.score is not None and progress.score >= stop_at
                    if reached or progress.report.steps >= steps:
                        break
                    progress.run_round(signals, until)
            finally:
                signals.hold()
                self._leave(signals)

    def _report(self, signals: Signals) -> None:
        progress, output, hooks = self._progress, self._output, self.config.hooks
        if progress.earlier:
            for report in progress.earlier:
                output.write(report)
            progress.earlier, progress.whole = [], True
        progress.finish_updates(signals)
        progress.evaluate_if_due(signals)
        report = progress.report
        if report.evaluation and report.evaluation.return_mean is not None:
            output.offer_best(self.agent, report.evaluation.return_mean)
        progress.logged_steps = report.steps
        output.write(report)
        for hook in hooks["on_evaluate_end"] if report.evaluation else ():
            hook(report)
        for hook in hooks["on_train_result"] if report.steps else ():
            hook(report)
        if output.checkpoint_due():
            self._save()

    def _leave(self, signals: Signals) -> None:
        if (folder := self._output.folder) is None:
            return
        if self._progress.whole and self._saved != self._position():
            self._save()
        else:
            self._output.save(self.agent, None)
        if signals.received and self._saved:
            log.warning(
                f"Stopped, with a checkpoint at step {self._saved[0]:,}. To resume, run `paceline resume "
                f"{shlex.quote(str(folder.path))}`, or run the same program with resume=True (--resume)."
            )

    def _save(self) -> None:
        if self._output.folder:
            self._output.save(self.agent, self._progress.state())
            self._saved = self._position()

    def _position(self) -> tuple[int, ...]:
        return self.steps, self.report.updates, self._progress.logged_steps

    def _end_if_suspended(self) -> None:
        if inspect.isgenerator(rounds := self._rounds and self._rounds()) and not rounds.gi_running:
            rounds.close()

    def _stop_iterating(self) -> None:
        if inspect.isgenerator(rounds := self._rounds and self._rounds()) and rounds.gi_running:
            raise PacelineError("The trainer is in the middle of training. To stop early, use iterate and break.")
        self._end_if_suspended()

    def _require_usable(self) -> None:
        if self._closed:
            raise PacelineError("This trainer is closed. Make a new one, or use Trainer.resume.")
        if not self._progress.whole:
            raise PacelineError(
                "This trainer is partway through a round, or failed there. Call this between rounds (in "
                "on_train_result); after a failure, use Trainer.resume or reset."
            )
