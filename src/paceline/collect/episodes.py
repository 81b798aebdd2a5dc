"""Builds episodes from rows, across rounds, and calls the episode hooks."""

from typing import Any

import numpy as np

from paceline.collect.callback import EPISODE_HOOKS, Hooks
from paceline.collect.sampler import Sample
from paceline.data.episode import Episode
from paceline.data.recorder import masks_of
from paceline.data.stats import Stats
from paceline.files.plain import NotPlainError, encode


class EpisodeTracker:
    def __init__(self, hooks: Hooks, *, evaluating: bool) -> None:
        self._hooks, self._evaluating = hooks, evaluating
        self.in_progress: dict[int, Episode] = {}

    def follow(self, sample: Sample) -> tuple[Stats, list[Episode]]:
        """Walks through a sample's rows. Gives its statistics, and the episodes that ended."""
        rows, ended = sample.rows, []
        on_start, on_step, on_end = (self._hooks[name] for name in EPISODE_HOOKS)
        columns = (rows[name].tolist() for name in ("episode", "t", "lane", "terminated", "truncated"))
        steps = zip(self._file(rows), sample.infos, *columns, strict=True)
        for episode, info, number, t, lane, terminated, truncated in steps:
            if episode is None:
                continue
            if t == 0:
                self.in_progress[lane] = episode
                episode.infos.append(sample.reset_infos[number])
                for hook in on_start:
                    hook(episode)
            episode.reveal(info, terminated, truncated)
            for hook in on_step:
                hook(episode)
            if (terminated or truncated) and number not in sample.lost:
                for hook in on_end:
                    hook(episode)
                ended.append(self.in_progress.pop(lane))
        return Stats.of(len(rows), sample.returns, sample.lengths, [episode.metrics for episode in ended]), ended

    def state(self) -> dict[int, Any]:
        """Each lane's episode, or None where it holds what a file cannot."""
        return {
            lane: episode.state() if _is_plain(episode.user) else None for lane, episode in self.in_progress.items()
        }

    def restore(self, state: dict[int, Any], infos: list[Any]) -> None:
        self.in_progress = {lane: Episode.from_state(each) for lane, each in state.items() if each and infos[lane]}
        for lane, episode in self.in_progress.items():
            episode.env, episode.infos = lane, infos[lane]

    def _file(self, rows: np.ndarray) -> list[Episode | None]:
        """Stores the rows in their episodes, and gives each row's episode. None is one that began unwatched."""
        order = np.argsort(rows["episode"], kind="stable")
        ids, starts = np.unique(rows["episode"][order], return_index=True)
        episodes = {}
        for number, piece in zip(ids.tolist(), np.split(order, starts[1:]), strict=True):
            own = rows[piece]
            episode = episodes[number] = self._new(own) if own["t"][0] == 0 else self.in_progress.get(own["lane"][0])
            if episode is not None:
                episode.store(own)
        return [episodes[number] for number in rows["episode"].tolist()]

    def _new(self, rows: np.ndarray) -> Episode:
        log_probs = None if np.isnan(rows["log_prob"][0]) else np.zeros(0)
        episode = Episode(
            rows["observation"][:1], rows["action"][:0], [], log_probs=log_probs, action_masks=masks_of(rows[:0])
        )
        episode.evaluating, episode.env = self._evaluating, int(rows["lane"][0])
        return episode


def _is_plain(value: Any) -> bool:
    try:
        encode(value, {})
    except NotPlainError:
        return False
    return True
