"""Builds episodes from rows, across rounds, and calls the episode hooks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from paceline.collect.callback import EPISODE_HOOKS, Hooks
from paceline.collect.sampler import Sample
from paceline.collect.scoring import game_stats
from paceline.data.episode import Episode
from paceline.data.game_episode import GameEpisode
from paceline.data.recorder import masks_of
from paceline.data.roster import Roster
from paceline.data.stats import Stats
from paceline.files.plain import is_plain


class Tracker(ABC):
    kind: Any  # Of its episodes.

    def __init__(self, hooks: Hooks, *, evaluating: bool) -> None:
        self._hooks, self._evaluating = hooks, evaluating
        self.in_progress: dict[int, Any] = {}

    @abstractmethod
    def summarize(self, sample: Sample, logged: Any = ()) -> Stats: ...

    @abstractmethod
    def _episodes(self, sample: Sample) -> tuple[Iterable[Any], Callable[[Any, int], None] | None]:
        """Each step's episode, or None for one that began unwatched, and what more to do as a step is revealed."""

    def stats(self, sample: Sample) -> Stats:
        """It builds episodes only if a hook would see them."""
        return self.follow(sample)[0] if self._hooks.watch_episodes else self.summarize(sample)

    def follow(self, sample: Sample) -> tuple[Stats, list[Any]]:
        """Walks through a sample's steps. Gives its statistics, and the episodes that ended."""
        (episodes, complete), ended = self._episodes(sample), []
        on_start, on_step, on_end = (self._hooks[name] for name in EPISODE_HOOKS)
        columns = (sample.rows[name].tolist() for name in ("episode", "t", "lane", "terminated", "truncated"))
        steps = zip(episodes, sample.infos, *columns, strict=True)
        for step, (episode, info, number, t, lane, terminated, truncated) in enumerate(steps):
            if episode is None:
                continue
            if t == 0:
                self.in_progress[lane] = episode
                episode.evaluating, episode.env = self._evaluating, lane
                episode.infos.append(sample.reset_infos[number])
                for hook in on_start:
                    hook(episode)
            episode.reveal(info, terminated, truncated)
            if complete:
                complete(episode, step)
            for hook in on_step:
                hook(episode)
            if (terminated or truncated) and number not in sample.lost:
                for hook in on_end:
                    hook(episode)
                ended.append(self.in_progress.pop(lane))
        return self.summarize(sample, [episode.metrics for episode in ended]), ended

    def state(self) -> dict[int, Any]:
        """Each lane's episode, or None where it holds what a file cannot."""
        states = {lane: episode.state() for lane, episode in self.in_progress.items()}
        return {lane: state if is_plain(state) else None for lane, state in states.items()}

    def restore(self, state: dict[int, Any], infos: list[Any]) -> None:
        self.in_progress = {
            lane: self.kind.from_state(each, lane, infos[lane]) for lane, each in state.items() if each and infos[lane]
        }


class EpisodeTracker(Tracker):
    kind = Episode

    def summarize(self, sample: Sample, logged: Any = ()) -> Stats:
        return Stats.of(len(sample.rows) or sum(sample.lengths), sample.returns, sample.lengths, logged)

    def _episodes(self, sample: Sample) -> tuple[Iterable[Any], None]:
        return _file(sample.rows, lambda row: self.in_progress.get(sample.rows["lane"].item(row))), None


class GameTracker(Tracker):
    kind = GameEpisode

    def __init__(self, hooks: Hooks, roster: Roster, metric: Any, *, evaluating: bool) -> None:
        super().__init__(hooks, evaluating=evaluating)
        self._roster, self._metric = roster, metric

    def summarize(self, sample: Sample, logged: Any = ()) -> Stats:
        return game_stats(self._roster, sample.games, self._metric, logged)

    def _episodes(self, sample: Sample) -> tuple[Iterable[Any], Callable[[Any, int], None]]:
        agents, games = self._roster.agents, sample.games
        begun = {
            number: GameEpisode(dict(zip(agents, own.policies, strict=True))) for number, own in games.lineups.items()
        }
        places = zip(sample.rows["episode"].tolist(), sample.rows["lane"].tolist(), strict=True)
        episodes = [begun[number] if number in begun else self.in_progress.get(lane) for number, lane in places]
        before, after = (self._roster.records(sample.rows[name]) for name in ("observation", "next_observation"))
        rewards, seen = after["reward"], (before["flags"] > 0) | (after["flags"] > 0) | (after["reward"] != 0)
        closed: dict[int, list[tuple]] = {}
        for name, rows in games.rows.items():
            for step, *move in self._moves(rows, games.places[name]):
                closed.setdefault(step - games.first_step, []).append(tuple(move))

        def complete(episode: GameEpisode, step: int) -> None:
            for agent in np.flatnonzero(seen[step]).tolist():
                episode.returns[agents[agent]] = episode.returns.get(agents[agent], 0) + rewards.item(step, agent)
            for move in closed.get(step, ()):
                episode.reveal_move(*move)

        return episodes, complete

    def _moves(self, rows: np.ndarray, places: dict[str, np.ndarray]) -> Iterable[tuple]:
        def earlier(row: int) -> Episode | None:
            game = self.in_progress.get(places["env"].item(row))
            return None if game is None else game.agents.get(places["agent"].item(row))

        flags = (rows[name].tolist() for name in ("turn", "terminated", "truncated"))
        return zip(rows["closed"].tolist(), places["agent"].tolist(), _file(rows, earlier), *flags, strict=True)


def _file(rows: np.ndarray, earlier: Callable[[int], Episode | None]) -> list[Episode | None]:
    """Stores the rows in their episodes, and gives each row's. `earlier` finds one that began before them."""
    order = np.argsort(rows["episode"], kind="stable")
    ids, starts = np.unique(rows["episode"][order], return_index=True)
    episodes = {}
    for number, piece in zip(ids.tolist(), np.split(order, starts[1:]), strict=True):
        own = rows[piece]
        episode = episodes[number] = _new(own) if own["t"][0] == 0 else earlier(piece.item(0))
        if episode is not None:
            episode.store(own)
    return [episodes[number] for number in rows["episode"].tolist()]


def _new(rows: np.ndarray) -> Episode:
    log_probs = None if np.isnan(rows["log_prob"][0]) else np.zeros(0)
    return Episode(
        rows["observation"][:1], rows["action"][:0], [], log_probs=log_probs, action_masks=masks_of(rows[:0])
    )
