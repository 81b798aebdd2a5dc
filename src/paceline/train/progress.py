"""A run in memory: the round, the evaluation that follows it, and the state that a checkpoint holds."""

import time
from collections import deque
from dataclasses import replace
from typing import Any

from paceline.collect.collector import score
from paceline.collect.episodes import EpisodeTracker
from paceline.collect.resumable import ResumableSampler
from paceline.collect.transform import run_batch_hooks, take_back
from paceline.data.report import Report
from paceline.data.spaces import Spaces
from paceline.data.stats import FrozenDict, Stats, mean
from paceline.envs.copies import Copies
from paceline.envs.source import name_of
from paceline.errors import PacelineError
from paceline.files.plain import require_plain
from paceline.policy.agent import Agent
from paceline.policy.storage import describe
from paceline.train.config import RunConfig
from paceline.train.evaluation import Evaluator
from paceline.train.learning import Learning
from paceline.train.signals import Signals

# With no evaluation, `stop_at` looks at a round's episodes, and back to this many, to outweigh a lucky one.
SCORED_EPISODES = 10


class Progress:
    def __init__(self, config: RunConfig) -> None:
        self.config, self.hooks = config, config.hooks
        self.copies = Copies(config.source, config.envs, keep_infos=self.hooks.watch_episodes)
        watched = self.hooks.watch_episodes or self.hooks.watch_batches
        self.learning = Learning(config.algorithm, self.copies.spaces, config.envs, config.seed, log_probs=watched)
        self.sampler = ResumableSampler(self.copies, self.learning.actor, config.batch_mode, config.seed)
        self.tracker = EpisodeTracker(self.hooks, evaluating=False)
        self.evaluator = config.evaluation and Evaluator(
            config.evaluation, self.copies, self.learning.policy, config.seed
        )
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

    def run_round(self, signals: Signals) -> None:
        """Collect, transform, store, update."""
        started, sampler, learning, hooks = time.perf_counter(), self.sampler, self.learning, self.hooks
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
            take_back(run_batch_hooks(hooks, rows), rows, self.copies.spaces)
        learning.learn(rows)
        if stats.episodes and not self.evaluator:
            self._recent_returns.extend(stats.returns)
            self.score = mean(stats.returns if stats.episodes >= SCORED_EPISODES else self._recent_returns)
        seconds = self.report.seconds + time.perf_counter() - started
        self.report, self.whole = Report(learning.steps, learning.updates, seconds, stats, learning.losses), True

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
        if stored["spaces"] != policy["spaces"]:
            raise PacelineError(
                f"The run in {owner} has {Spaces.from_json(stored['spaces'])}, but {self.config.source.name} has "
                f"{self.copies.spaces}. Pass the environment that it was trained on."
            )
        if stored != policy:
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


def _callback_state(callback: Any) -> Any:
    return require_plain(callback.state(), f"{name_of(callback)}.state()")
