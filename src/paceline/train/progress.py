"""A run in memory: the round, the evaluation that follows it, and the state that a checkpoint holds."""

import time
from collections import deque
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from paceline.collect.collector import score
from paceline.collect.compiled import CompiledSampler
from paceline.collect.episodes import EpisodeTracker
from paceline.collect.opening import open_copies
from paceline.collect.resumable import ResumableSampler
from paceline.collect.transform import run_batch_hooks, take_back
from paceline.data.report import Report
from paceline.data.seeds import streams
from paceline.data.spaces import Spaces
from paceline.data.stats import FrozenDict, Stats, mean
from paceline.envs.copies import Copies
from paceline.errors import PacelineError, name_of
from paceline.files.plain import require_plain
from paceline.policy.agent import Agent
from paceline.policy.storage import describe
from paceline.train.config import RunConfig
from paceline.train.evaluation import Evaluator
from paceline.train.fused import MOST_STEPS, Fused, stats_by_round
from paceline.train.learning import MOST_UPDATES_A_CALL, Learning
from paceline.train.signals import Signals

# With no evaluation, `stop_at` looks at a round's episodes, and back to this many, to outweigh a lucky one.
SCORED_EPISODES = 10


class Progress:
    def __init__(self, config: RunConfig, stored: dict[str, Any] | None = None) -> None:
        """`stored` is the state that will be restored."""
        self.config, self.hooks, placement = config, config.hooks, config.placement
        watched = self.hooks.watch_episodes or self.hooks.watch_batches
        with ExitStack() as stack:
            self.copies = copies = open_copies(config.source, placement, keep_infos=self.hooks.watch_episodes)
            stack.callback(copies.close)
            if isinstance(copies, Copies):
                copies.seed(streams(config.seed, "train env", (), copies.count))
            self.learning = learning = Learning(
                config.algorithm, self._spaces(stored), copies.count, config.seed, log_probs=watched
            )
            self.sampler: Any
            self._fused = None
            if isinstance(copies, Copies):
                options = {"keep_raw": watched, "wait_for": placement.wait_for}
                self.sampler = ResumableSampler(copies, learning.actor, config.batch_mode, config.seed, **options)
            else:
                length = min(learning.needs.rollout, MOST_STEPS)
                self.sampler = CompiledSampler(
                    copies, learning.actor, config.batch_mode, length, keep_rows=True, keep_raw=watched
                )
                self.sampler.seed(config.seed, "train")
                replayed = learning.needs.replayed
                long = replayed and replayed.updates_per_step * learning.round_steps > MOST_UPDATES_A_CALL
                self._fused = None if watched or long or config.batch_mode == "complete_episodes" else Fused()
            self.evaluator = config.evaluation and Evaluator(
                config.evaluation, copies, placement, learning.policy, config.seed
            )
            stack.pop_all()
        self.tracker = EpisodeTracker(self.hooks, evaluating=False)
        self.earlier: list[Report] = []  # Of the rounds that were run in one call with the latest, and before it.
        self.report = Report(0, 0, 0.0, Stats(), FrozenDict())
        self.logged_steps = -1  # Of the last report that was finished and written.
        self.evaluated_steps: int | None = None
        self.score: float | None = None  # What `stop_at` is compared with.
        self.whole = True  # False from the end of a round's collection until the end of its learning.
        self._about = {"env": config.source.to_json()}
        self._recent_returns: deque[float] = deque(maxlen=SCORED_EPISODES)

    @property
    def unreported(self) -> bool:
        return self.report.steps > self.logged_steps and bool(self.report.steps or self.evaluator)

    def agent(self) -> Agent:
        return self.learning.agent(self._about)

    def run_round(self, signals: Signals, until: int = 0) -> None:
        """Collect, transform, store, update. A compiled environment may run more rounds, towards the step `until`."""
        started, sampler, learning, hooks = time.perf_counter(), self.sampler, self.learning, self.hooks
        if self._fused:
            self.run_fused([self], self._fused, until)
            return
        mark = sampler.mark()
        try:
            signals.allow()
            sample = sampler.sample(learning.round_steps)
            signals.hold()
        except BaseException:
            signals.hold()
            sampler.rewind(mark)
            raise
        self.whole, rows = False, sample.rows
        stats = self.tracker.follow(sample)[0] if hooks.watch_episodes else Stats.of(len(rows), *sample[1:3])
        if hooks.watch_batches:
            take_back(run_batch_hooks(hooks, rows), rows, learning.spaces)
        learning.learn(rows)
        self._score(stats)
        seconds = self.report.seconds + time.perf_counter() - started
        self.report, self.whole = Report(learning.steps, learning.updates, seconds, stats, learning.losses), True

    def run_fused(self, runs: list["Progress"], fused: Fused, until: int) -> None:
        """Rounds of this run and of others like it, at least one and never past the next evaluation."""
        started, steps = time.perf_counter(), self.learning.steps
        until = min(until, self.evaluator.next_due(steps)) if self.evaluator else until
        self.whole = len(runs) > 1  # A run alone is updated in place.
        wanted = max(-((steps - until) // self.learning.round_steps), 1)
        outcomes, rounds = fused.run([(run.learning, run.sampler) for run in runs], wanted)
        seconds = (time.perf_counter() - started) / rounds
        for run, outcome in zip(runs, outcomes, strict=True):
            try:
                run.sampler.require_sound(outcome.lanes)
                run.learning.require_finite(outcome.figures, rounds)
            except PacelineError as error:
                raise PacelineError(f"Seed {run.config.seed}: {error}" if len(runs) > 1 else str(error)) from None
        for run, outcome in zip(runs, outcomes, strict=True):
            run.sampler.lanes = outcome.lanes
            learned, before = (
                run.learning.take_rounds(outcome.leaves, outcome.policy_leaves, outcome.figures, rounds),
                run.report.seconds,
            )
            for number, (stats, (steps, updates, losses)) in enumerate(
                zip(stats_by_round(outcome, rounds), learned, strict=True), 1
            ):
                run._score(stats)
                run.earlier.append(Report(steps, updates, before + number * seconds, stats, losses))
            run.report = run.earlier.pop()
            run.whole = not run.earlier

    def share_evaluation(self, other: "Progress") -> None:
        """So that runs of one compiled environment compile it once."""
        if self.evaluator and other.evaluator:
            self.evaluator.sampler = other.evaluator.sampler

    def finish_updates(self, signals: Signals) -> None:
        """A long round can stop, and be saved, between its calls."""
        while (learning := self.learning).owed:
            signals.allow()
            signals.hold()
            started, self.whole = time.perf_counter(), False
            learning.learn_more()
            seconds = self.report.seconds + time.perf_counter() - started
            self.report = replace(self.report, updates=learning.updates, seconds=seconds, losses=learning.losses)
            self.whole = True

    def evaluate_if_due(self, signals: Signals) -> None:
        if not (self.evaluator and self.evaluator.due(self.report.steps, self.evaluated_steps)):
            return
        started = time.perf_counter()
        try:
            signals.allow()
            sample = self.evaluator.play(self.learning.policy, self.report.steps)
        finally:
            signals.hold()
        stats = score(sample, self.hooks)
        self.report = replace(
            self.report, evaluation=stats, seconds=self.report.seconds + time.perf_counter() - started
        )
        self.evaluated_steps, self.score = self.report.steps, stats.return_mean

    def state(self) -> dict[str, Any]:
        return {
            "policy": describe(self.learning.policy),
            "learning": self.learning.state(),
            "sampler": self.sampler.state(),
            "episodes": self.tracker.state(),
            "callbacks": [(name_of(callback), _callback_state(callback)) for callback in self.hooks.callbacks],
            "report": self.report.to_json(),
            "logged_steps": self.logged_steps,
            "evaluated_steps": self.evaluated_steps if self.evaluator else None,
            "score": self.score,
            "recent_returns": self._recent_returns,
        }

    def restore(self, state: dict[str, Any], owner: str) -> None:
        stored, policy = state["policy"], describe(self.learning.policy)
        if any(stored["spaces"][name] != policy["spaces"][name] for name in ("observation", "action")):
            theirs = Spaces.from_json({name: stored["spaces"][name] for name in ("observation", "action")})
            raise PacelineError(
                f"The run in {owner} has {theirs}, but {self.config.source.name} has "
                f"{self.copies.spaces}. Pass the environment that it was trained on."
            )
        if (senses := Spaces.stored_senses(stored["spaces"])) != policy["spaces"]["senses"]:
            raise PacelineError(f"The policy in {owner} sees {senses}, which cannot change on resume.")
        if stored["network"] != policy["network"]:
            raise PacelineError(
                f"The run in {owner} has the network {stored['network']}, which cannot change on resume."
            )
        self.learning.restore(state["learning"], owner)
        lost = {lane for lane, episode in state["episodes"].items() if episode is None}
        infos = self.sampler.restore(state["sampler"], lost)
        if self.hooks.watch_episodes:
            self.tracker.restore(state["episodes"], infos)
        waiting = list(self.hooks.callbacks)
        for name, callback_state in state["callbacks"]:
            index = [name_of(callback) for callback in waiting].index(name)
            waiting.pop(index).restore(callback_state)
        self.report, self._recent_returns = Report.from_json(state["report"]), state["recent_returns"]
        self.logged_steps, self.evaluated_steps = state["logged_steps"], state["evaluated_steps"]
        # A score from training episodes does not stand for an evaluation's, nor the other way round.
        self.score = state["score"] if bool(self.evaluator) == (self.evaluated_steps is not None) else None

    def close(self) -> None:
        self.copies.close()
        if self.evaluator:
            self.evaluator.copies.close()

    def _spaces(self, stored: dict[str, Any] | None) -> Spaces:
        """A resumed run goes on seeing the masks and images that it saw."""
        raw, senses = self.copies.spaces, self.config.algorithm.needs.senses
        if stored:
            had = Spaces.stored_senses(stored["policy"]["spaces"])
            return raw.sensing(senses, mask=senses.mask and had["mask"], images=had["images"])
        unplaced = senses.mask == "auto" and raw.actions.has_choices and not senses.located(raw.observation).mask
        return raw.sensing(senses.located(raw.observation, in_info=unplaced and self.copies.offers_masks()))

    def _score(self, stats: Stats) -> None:
        if stats.episodes and not self.evaluator:
            self._recent_returns.extend(stats.returns)
            self.score = mean(stats.returns if stats.episodes >= SCORED_EPISODES else self._recent_returns)


def _callback_state(callback: Any) -> Any:
    return require_plain(callback.state(), f"{name_of(callback)}.state()")
