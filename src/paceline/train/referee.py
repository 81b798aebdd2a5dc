"""Evaluates the policies of a game. Where seats are swapped, it also keeps the standing best and its rating."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax

from paceline.collect.episodes import GameTracker
from paceline.collect.players import RANDOM, open_table, plan_seats
from paceline.collect.sampler import Sample
from paceline.collect.seating import OPPONENT, Swapping
from paceline.data.batch import DEFAULT_POLICY
from paceline.data.stats import FrozenDict, Match, Stats
from paceline.envs.copies import Copies
from paceline.errors import PacelineError
from paceline.policy.agent import Agent
from paceline.train.beside import Played
from paceline.train.cast import Cast
from paceline.train.config import RunConfig
from paceline.train.evaluation import Evaluation
from paceline.train.site import Site


class Referee:
    """The best is the policy with the highest score against the reference opponent, until it wins every game there.

    From then on a policy must win them all too, and then beat the best. `rung` counts the times that one has.
    """

    def __init__(self, config: RunConfig, site: Site, settings: Evaluation, copies: Copies) -> None:
        self._config, self._settings, self._copies, self._roster = config, settings, copies, copies.spaces.roster
        self._site, opponent = site, settings.opponent
        self._opponent = RANDOM if opponent is None and config.self_play else opponent
        self._best: dict[str, Any] | None = None  # Its leaves, score and rating, and whether it won every game.
        self.rung = 0

    def require_playable(self, cast: Cast) -> None:
        open_table(self._copies, *self._seated(cast), explore=False, watched=False)

    def playing(self, cast: Cast) -> Callable[[], Played]:
        (players, seating), steps, changes = self._seated(cast), cast.steps, cast.changes
        seats, watched = cast.mapping if cast.league else None, self._config.hooks.watch_episodes

        def play() -> Played:
            sample = self._sample(players, seating, "evaluate", steps, explore=self._settings.explore, watched=watched)
            stats, counts = self._tracker().summarize(sample), True
            if seats and stats.matches:
                stats, counts = self._rated(stats, players, seating, seats, steps)

            def followed() -> Stats:
                return replace(stats, metrics=self._tracker().follow(sample)[0].metrics) if watched else stats

            return Played(followed, (changes, self.rung) if counts else None)

        return play

    def _rated(self, stats: Stats, players: dict[str, Any], seating: Any, seats: Any, steps: int) -> tuple[Stats, bool]:
        """Gives also whether this policy is the new best."""
        (match,), agent, best = stats.matches.values(), players[DEFAULT_POLICY], self._best
        if best and best["unbeaten"]:
            duel = self._duel(agent, seats, "duel", steps)
            stats = replace(stats, matches=FrozenDict({**stats.matches, "best": duel}), elo=best["elo"] + lead(duel))
            if promoted := match.wins == match.games and duel.wins > duel.losses:
                # Rated on new games, since luck in those that chose it would lift every later rating.
                elo, self.rung = best["elo"] + lead(self._duel(agent, seats, "rate", steps)), self.rung + 1
        else:
            stats = replace(stats, elo=lead(match))
            if promoted := (not best or stats.return_mean > best["score"]) or match.wins == match.games:
                again = partial(self._match, players, seating, "rate", steps, explore=self._settings.explore)
                elo = lead(again()) if match.wins == match.games else 0.0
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

    def _duel(self, agent: Agent, seats: tuple[str, ...], purpose: str, steps: int) -> Match:
        """Both explore, or every game from a seat would be the same one."""
        best: Any = self._best
        standing = Agent(jax.tree.unflatten(jax.tree.structure(agent.policy), jax.device_put(best["leaves"])), seed=0)
        seating = Swapping(seats, DEFAULT_POLICY, "best")
        return self._match({DEFAULT_POLICY: agent, OPPONENT: standing}, seating, purpose, steps, explore=True)

    def _match(self, players: dict[str, Any], seating: Any, purpose: str, steps: int, *, explore: bool) -> Match:
        sample = self._sample(players, seating, purpose, steps, explore=explore, watched=False)
        (match,) = self._tracker().summarize(sample).matches.values()
        return match

    def _sample(
        self, players: dict[str, Any], seating: Any, purpose: str, steps: int, *, explore: bool, watched: bool
    ) -> Sample:
        table = open_table(self._copies, players, seating, explore=explore, watched=watched)
        sampler = self._site.evaluation_sampler(self._copies, table, keep_rows=watched)
        sampler.seed(self._config.seed, purpose, steps)
        return sampler.sample(self._settings.episodes, "episodes")

    def _tracker(self) -> GameTracker:
        return GameTracker(self._config.hooks, self._roster, self._config.reward_metric, evaluating=True)


def lead(match: Match) -> float:
    """In Elo points. One drawn game is added, so that winning them all gives a finite number."""
    return 400 * math.log10((match.wins + match.draws / 2 + 0.5) / (match.losses + match.draws / 2 + 0.5))
