"""Evaluates the policies of a game. Where seats are swapped, it also keeps the standing best and its rating."""

import math
from dataclasses import replace
from typing import Any

import jax

from paceline.collect.episodes import GameTracker
from paceline.collect.players import RANDOM, open_table, plan_seats
from paceline.collect.sampler import Sampler
from paceline.collect.seating import OPPONENT, Swapping
from paceline.data.batch import DEFAULT_POLICY
from paceline.data.stats import FrozenDict, Match, Stats
from paceline.envs.copies import Copies
from paceline.errors import PacelineError
from paceline.policy.agent import Agent
from paceline.train.cast import Cast
from paceline.train.config import RunConfig
from paceline.train.evaluation import Evaluation
from paceline.train.signals import Signals


class Referee:
    """The best is the policy with the highest score against the reference opponent, until it wins every game there.

    From then on a policy must win them all too, and then beat the best. `rung` counts the times that one has.
    """

    def __init__(self, config: RunConfig, settings: Evaluation, copies: Copies) -> None:
        self._config, self._settings, self._copies, self._roster = config, settings, copies, copies.spaces.roster
        opponent = settings.opponent
        self._opponent = RANDOM if opponent is None and config.self_play else opponent
        self._best: dict[str, Any] | None = None  # Its leaves, score and rating, and whether it won every game.
        self.rung = 0

    def require_playable(self, cast: Cast) -> None:
        open_table(self._copies, *self._seated(cast), explore=False, watched=False)

    def evaluate(self, cast: Cast, signals: Signals) -> tuple[Stats, bool]:
        """Gives also whether these policies may be the best."""
        self._signals = signals
        players, seating = self._seated(cast)
        stats = self._play(players, seating, "evaluate", cast.steps, explore=self._settings.explore)
        if not (cast.league and stats.matches):
            return stats, True
        (match,), agent, best = stats.matches.values(), players[DEFAULT_POLICY], self._best
        if best and best["unbeaten"]:
            duel = self._duel(agent, cast, "duel")
            stats = replace(stats, matches=FrozenDict({**stats.matches, "best": duel}), elo=best["elo"] + lead(duel))
            if promoted := match.wins == match.games and duel.wins > duel.losses:
                # Rated on new games, since luck in those that chose it would lift every later rating.
                elo, self.rung = best["elo"] + lead(self._duel(agent, cast, "rate")), self.rung + 1
        else:
            stats = replace(stats, elo=lead(match))
            if promoted := (not best or stats.return_mean > best["score"]) or match.wins == match.games:
                elo = self._rating(players, seating, cast) if match.wins == match.games else 0.0
        if promoted:
            leaves, unbeaten = jax.tree.leaves(agent.policy), match.wins == match.games
            self._best = {"leaves": leaves, "score": stats.return_mean, "elo": elo, "unbeaten": unbeaten}
            self.rung = max(self.rung, unbeaten)
        return stats, promoted

    def state(self) -> tuple:
        return self._best, self.rung

    def restore(self, state: tuple) -> None:
        self._best, self.rung = state

    def _seated(self, cast: Cast) -> tuple[dict[str, Any], Any]:
        players = cast.players({})
        if self._opponent is None:
            return players, cast.table.seating
        if not cast.several:
            return plan_seats(self._roster, players[DEFAULT_POLICY], None, self._opponent)
        own = {name: player for name, player in players.items() if not cast.members[name].frozen}
        mapping = {agent: name for agent, name in zip(self._roster.agents, cast.mapping, strict=True) if name in own}
        if len(mapping) in (0, len(cast.mapping)):
            raise PacelineError(
                "An evaluation's opponent plays the agents whose policies do not learn, so there must be some of each."
            )
        return plan_seats(self._roster, own, mapping, self._opponent)

    def _rating(self, players: dict[str, Any], seating: Any, cast: Cast) -> float:
        stats = self._play(players, seating, "rate", cast.steps, explore=self._settings.explore)
        return lead(*stats.matches.values())

    def _duel(self, agent: Agent, cast: Cast, purpose: str) -> Match:
        """Both explore, or every game from a seat would be the same one."""
        best: Any = self._best
        standing = Agent(jax.tree.unflatten(jax.tree.structure(agent.policy), jax.device_put(best["leaves"])), seed=0)
        seating = Swapping(cast.mapping, DEFAULT_POLICY, "best")
        stats = self._play({DEFAULT_POLICY: agent, OPPONENT: standing}, seating, purpose, cast.steps, explore=True)
        return stats.matches["best"]

    def _play(self, players: dict[str, Any], seating: Any, purpose: str, steps: int, *, explore: bool) -> Stats:
        config, copies = self._config, self._copies
        watched = config.hooks.watch_episodes and purpose == "evaluate"
        table = open_table(copies, players, seating, explore=explore, watched=watched)
        sampler = Sampler(copies, table, "complete_episodes", keep_rows=watched)
        with self._signals.allowed():
            sampler.seed(config.seed, purpose, steps)
            sample = sampler.sample(self._settings.episodes, "episodes")
        tracker = GameTracker(config.hooks, self._roster, config.reward_metric, evaluating=True)
        return tracker.follow(sample)[0] if watched else tracker.summarize(sample)


def lead(match: Match) -> float:
    """In Elo points. One drawn game is added, so that winning them all gives a finite number."""
    return 400 * math.log10((match.wins + match.draws / 2 + 0.5) / (match.losses + match.draws / 2 + 0.5))
