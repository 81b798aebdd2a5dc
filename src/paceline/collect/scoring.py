"""The statistics of whole games."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from paceline.collect.table import Games, Result
from paceline.data.roster import Roster
from paceline.data.stats import FrozenDict, Match, Stats
from paceline.errors import PacelineError, name_of

# Each is over the scored agents that took part.
METRICS: dict[str, Any] = {"sum": np.sum, "mean": np.mean, "min": np.min, "max": np.max}


def checked_metric(metric: Any) -> Any:
    if metric is not None and not callable(metric) and not (isinstance(metric, str) and metric in METRICS):
        raise PacelineError(
            "reward_metric must be a function from returns[episodes, agents] to one number an episode, "
            f"or one of {', '.join(METRICS)}. Got {metric!r:.80}."
        )
    return metric


def game_stats(roster: Roster, games: Games, metric: Any, logged: Sequence[Mapping[str, float]] = ()) -> Stats:
    if not (results := games.results):
        return Stats(0, games.steps)
    by_agent, by_policy = dict[Any, list[float]](), dict[str, list[float]]()
    for lineup, _, returns, took_part in results:
        totals: dict[str, float] = {}
        for agent, policy, own, there in zip(roster.agents, lineup.policies, returns.tolist(), took_part, strict=True):
            if there:
                by_agent.setdefault(agent, []).append(own)
                totals[policy] = totals.get(policy, 0) + own
        for policy, total in totals.items():
            by_policy.setdefault(policy, []).append(total)
    return replace(
        Stats.of(games.steps, _scores(results, metric), [result.length for result in results], logged),
        agent_returns=FrozenDict({agent: tuple(by_agent[agent]) for agent in roster.agents if agent in by_agent}),
        policy_returns=FrozenDict({policy: tuple(returns) for policy, returns in by_policy.items()}),
        matches=_matches(results),
    )


def outcome(result: Result) -> tuple[str, float]:
    """Where seats are swapped: the scored one, and 1 if it won, 0.5 for a draw or 0."""
    totals: dict[str, float] = {}
    for seat, own in zip(result.lineup.seats, result.returns.tolist(), strict=True):
        totals[seat] = totals.get(seat, 0) + own
    own, rival = totals.pop(seat := result.lineup.seats[result.lineup.scored.index(True)]), max(totals.values())
    return seat, 0.5 + (own > rival) / 2 - (own < rival) / 2


def _scores(results: list[Result], metric: Any) -> list[float]:
    returns = np.array([result.returns for result in results])
    scored = np.array([result.lineup.scored for result in results])
    if not callable(metric):
        counted = scored & np.array([result.took_part for result in results])
        return np.ma.filled(METRICS[metric or "sum"](np.ma.array(returns, mask=~counted), axis=1), 0).tolist()
    if results[0].lineup.seats:
        returns = np.take_along_axis(returns, np.argsort(~scored, axis=1, kind="stable"), 1)
    scores = np.asarray(given := metric(returns))
    if scores.shape != (len(results),) or scores.dtype.kind not in "biuf" or not np.isfinite(scores).all():
        raise PacelineError(
            f"The reward_metric {name_of(metric)} must give one finite number an episode, as returns.sum(axis=1) does. "
            f"For returns of shape {returns.shape} it gave {given!r:.80}."
        )
    return scores.astype(float).tolist()


def _matches(results: list[Result]) -> FrozenDict:
    counts: dict[str, dict[str, Counter[float]]] = {}
    for result in results:
        if result.lineup.opponent:
            seat, points = outcome(result)
            counts.setdefault(result.lineup.opponent, {}).setdefault(seat, Counter())[points] += 1

    def match(by_seat: dict[str, Counter[float]]) -> Match:
        total = sum(by_seat.values(), Counter[float]())
        seats = {seat: Match(own[1], own[0.5], own[0]) for seat, own in sorted(by_seat.items())}
        return Match(total[1], total[0.5], total[0], FrozenDict(seats))

    return FrozenDict({opponent: match(by_seat) for opponent, by_seat in sorted(counts.items())})
