"""Collecting experience and evaluating, outside training."""

from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Self

from paceline.collect.callback import Callback, Hooks
from paceline.collect.compiled import CompiledSampler, Hosted
from paceline.collect.episodes import EpisodeTracker
from paceline.collect.opening import make_sampler, open_copies
from paceline.collect.sampler import BatchMode, Sample, Sampler
from paceline.collect.scripted import ScriptedActor
from paceline.collect.transform import run_batch_hooks
from paceline.data.batch import Batch
from paceline.data.episode import Episode
from paceline.data.stats import Stats
from paceline.envs.copies import WORKER_TIMEOUT, Placement
from paceline.envs.source import EnvLike, EnvSource
from paceline.errors import PacelineError
from paceline.policy.acting import PolicyActor
from paceline.policy.agent import Agent
from paceline.settings import checked


@dataclass(frozen=True)
class Collected:
    stats: Stats
    episodes: list[Episode]  # Those that ended, with any steps from earlier calls.
    batch: Batch  # This call's rows, after any transform.


class Collector:
    """Runs `agent` in `envs` copies of an environment. Episodes carry on from one `collect` to the next.

    `agent` is an `Agent`, or any object with `act(observation)` and perhaps `reset_episode()`.
    """

    def __init__(
        self,
        env: EnvLike | None,
        agent: Any,
        *,
        env_kwargs: Mapping[str, Any] | None = None,
        envs: int | None = None,
        workers: int = 0,
        wait_for: int | None = None,
        worker_timeout: float = WORKER_TIMEOUT,
        seed: int = 0,
        explore: bool = False,
        callbacks: Callback | Iterable[Callback] | None = None,
        batch_mode: BatchMode = "truncate_episodes",
    ) -> None:
        self._hooks, self._seed = Hooks(callbacks), checked("seed", seed, int, at_least=0)
        self._sampler = _sampler(
            env, agent, env_kwargs, (envs, workers, wait_for, worker_timeout), explore, batch_mode, detailed=True
        )
        self._start()

    def collect(self, *, steps: int | None = None, episodes: int | None = None) -> Collected:
        """Exactly that many steps or episodes, shared evenly among the copies.

        With `complete_episodes`, each copy then finishes its episode, so there may be more steps. So there may be
        from a vector environment, whose copies step together.
        """
        if (steps is None) == (episodes is None):
            raise PacelineError("Give collect either steps= or episodes=.")
        unit: Any = "steps" if episodes is None else "episodes"
        count = checked(unit, steps if episodes is None else episodes, int, at_least=1)
        try:
            sample = self._sampler.sample(count, unit)
            stats, ended = self._tracker.follow(sample)
        except BaseException:
            # The copies have taken steps that nobody received, so their episodes cannot go on.
            self._sampler.abandon(range(self._sampler.copies.count))
            raise
        return Collected(stats, ended, run_batch_hooks(self._hooks, sample.rows))

    def reset(self) -> None:
        """Goes back to the state before the first `collect`."""
        self._sampler.copies.remake()
        self._start()

    def close(self) -> None:
        self._sampler.copies.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self) -> None:
        self._sampler.seed(self._seed, "collect")
        self._tracker = EpisodeTracker(self._hooks, evaluating=False)


def evaluate(
    agent: Any,
    env: EnvLike | None = None,
    episodes: int = 10,
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    envs: int | None = None,
    workers: int = 0,
    wait_for: int | None = None,
    worker_timeout: float = WORKER_TIMEOUT,
    seed: int = 0,
    explore: bool = False,
    callbacks: Callback | Iterable[Callback] | None = None,
    batch_mode: BatchMode = "truncate_episodes",
) -> Stats:
    """Statistics of exactly `episodes` whole episodes. With no `env`, it uses the one the agent was trained on."""
    hooks, episodes = Hooks(callbacks), checked("episodes", episodes, int, at_least=1)
    seed = checked("seed", seed, int, at_least=0)
    sampler = _sampler(
        env,
        agent,
        env_kwargs,
        (envs, workers, wait_for, worker_timeout),
        explore,
        batch_mode,
        detailed=hooks.watch_episodes,
    )
    with closing(sampler.copies):
        sampler.seed(seed, "collect")
        return score(sampler.sample(episodes, "episodes"), hooks)


def score(sample: Sample, hooks: Hooks) -> Stats:
    """The statistics of an evaluation's whole episodes."""
    if hooks.watch_episodes:
        return EpisodeTracker(hooks, evaluating=True).follow(sample)[0]
    return Stats.of(sum(sample.lengths), sample.returns, sample.lengths)


def _sampler(
    env: EnvLike | None, agent: Any, kwargs: Any, where: tuple, explore: bool, batch_mode: BatchMode, *, detailed: bool
) -> Sampler | CompiledSampler:
    """`where` has `envs`, `workers`, `wait_for` and `worker_timeout`."""
    explore, batch_mode = checked("explore", explore, bool), checked("batch_mode", batch_mode, BatchMode)
    policy = agent.policy if isinstance(agent, Agent) else None
    owner = f"The policy {agent.path}" if policy and agent.path else "The agent"
    trained_on = agent.about.get("env") if policy else None
    if trained_on and (env is None or EnvSource(env).is_named(trained_on["name"])):
        stored = EnvSource.from_json(trained_on, owner, env, kwargs)
        env, kwargs = stored.env, stored.kwargs
    elif env is None:
        raise PacelineError(f"{owner} names no environment. Pass one.")
    source = EnvSource(env, kwargs, policy.spaces.senses if policy else None)
    placement, scripted = Placement.of(source, *where, usual=1), type(agent) is not Agent or "act" in vars(agent)
    if scripted and not placement.workers and source.kind == "compiled":
        compiled, name = source.make(), source.name
        source = EnvSource(lambda: Hosted(compiled), None, source.senses)
        source.name = name
    copies = open_copies(source, placement, keep_infos=detailed)
    try:
        if policy:
            policy.spaces.require_match(copies.spaces, owner, source.name)
        actor: Any
        if policy and not scripted:
            actor = PolicyActor(policy, copies.count, explore=explore, log_probs=detailed)
        else:
            actor = ScriptedActor(agent, policy.spaces if policy else copies.spaces, copies.count, explore=explore)
        return make_sampler(copies, actor, batch_mode, keep_rows=detailed, wait_for=placement.wait_for)
    except BaseException:
        copies.close()
        raise
