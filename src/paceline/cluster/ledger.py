"""Puts samplers' pieces together as the sample that one sampler of all the copies would have given."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Self

import numpy as np

from paceline.cluster.station import Piece
from paceline.collect.sampler import Sample
from paceline.collect.table import Games


@dataclass
class Ledger:
    """Episodes are numbered here and nowhere else, so that a new sampler cannot repeat one."""

    episodes: np.ndarray  # By copy: the number of its latest,
    playing: np.ndarray  # whether that goes on,
    taken: np.ndarray  # and its steps in all.
    begun: int = 0

    @classmethod
    def start(cls, copies: int) -> Self:
        return cls(np.zeros(copies, np.int64), np.zeros(copies, bool), np.zeros(copies, np.int64))

    def copy(self) -> Self:
        return replace(self, episodes=self.episodes.copy(), playing=self.playing.copy(), taken=self.taken.copy())

    def merge(self, pieces: Sequence[tuple[range, Piece]]) -> Sample:
        """Each piece comes with its copies, in their order. Rows are put in order of (step, copy)."""
        clock, copies = int(self.taken.sum()), np.concatenate([np.arange(own.start, own.stop) for own, _ in pieces])
        lanes = [piece.sample.rows["lane"] for _, piece in pieces]
        counts = np.concatenate(
            [np.bincount(each, minlength=len(own)) for each, (own, _) in zip(lanes, pieces, strict=True)]
        )
        real = np.arange(counts.max())[:, None] < counts
        grid, first = real.cumsum().reshape(real.shape) - 1, 0
        rows, places = np.empty(counts.sum(), pieces[0][1].sample.rows.dtype), []
        opaque = f"V{rows.itemsize}"  # Far quicker to copy than field by field.
        for each, (own, piece) in zip(lanes, pieces, strict=True):
            places.append(grid[piece.ranks, each + first])
            rows.view(opaque)[places[-1]], first = piece.sample.rows.view(opaque), first + len(own)
        rows["lane"] = np.broadcast_to(copies, real.shape)[real]
        rows["episode"] = self._numbers(copies, real, rows["t"] == 0)
        ended, stepped = rows["terminated"] | rows["truncated"], counts > 0
        self.playing[copies[stepped]] = ~ended[grid[counts - 1, np.arange(len(copies))][stepped]]
        self.taken[copies] += counts

        samples = [piece.sample for _, piece in pieces]
        infos = _in_order([each.infos for each in samples], places)
        reset_infos = _renumbered(samples, places, rows, [each.reset_infos for each in samples])
        if samples[0].games is None:
            return Sample(rows, rows["return"][ended].tolist(), (rows["t"][ended] + 1).tolist(), infos, reset_infos)
        games = self._games([own for own, _ in pieces], samples, places, rows, clock)
        return Sample(rows, [], [], infos, reset_infos, games=games)

    def _numbers(self, copies: np.ndarray, real: np.ndarray, starts: np.ndarray) -> np.ndarray:
        numbers = np.full(real.shape, -1)
        numbers[real] = np.where(starts, self.begun + starts.cumsum() - 1, -1)
        numbers[0] = np.where(numbers[0] < 0, self.episodes[copies], numbers[0])
        numbers = np.maximum.accumulate(numbers)
        self.episodes[copies], self.begun = numbers[-1], self.begun + int(starts.sum())
        return numbers[real]

    def _games(
        self, owners: list[range], samples: list[Sample], places: list[Any], whole: np.ndarray, clock: int
    ) -> Games:
        rows, placed, joining = dict[str, list[Any]](), dict[str, list[Any]](), dict[str, list[Any]]()
        for own, sample, at in zip(owners, samples, places, strict=True):
            games: Games = sample.games
            for name, side in games.rows.items():
                side = self._in_all_lanes(side, own)
                closed = at.take(side["closed"] - games.first_step, mode="clip")
                made = np.where(
                    side["step"] < games.first_step, -1, at.take(side["step"] - games.first_step, mode="clip")
                )
                side["game"], side["step"], side["closed"] = whole["episode"][closed], clock + made, clock + closed
                rows.setdefault(name, []).append(side)
                if columns := games.places.get(name):
                    moved = {"episode": side["game"], "env": columns["env"] + own.start, "step": at[columns["step"]]}
                    placed.setdefault(name, []).append(columns | moved)
            for name, side in games.joining.items():
                side = self._in_all_lanes(side, own)
                side["game"] = self.episodes[side["lane"] % len(self.episodes)]
                joining.setdefault(name, []).append(side)
        joined, all_places = {name: np.concatenate(parts) for name, parts in rows.items()}, {}
        for name, parts in placed.items():
            order = np.argsort(np.concatenate([part["step"] for part in parts]), kind="stable")
            all_places[name] = {key: np.concatenate([part[key] for part in parts])[order] for key in parts[0]}
            joined[name] = joined[name][order]
        ends = [at[each.rows["terminated"] | each.rows["truncated"]] for each, at in zip(samples, places, strict=True)]
        results = _in_order([each.games.results for each in samples], ends)
        lineups = _renumbered(samples, places, whole, [each.games.lineups for each in samples])
        joiners = {name: np.concatenate(parts) for name, parts in joining.items()}
        return Games(clock, len(whole), joined, all_places, results, lineups, joiners)

    def _in_all_lanes(self, rows: np.ndarray, own: range) -> np.ndarray:
        """A policy's rows, with the lanes of the whole run. Its agents' stays need only be told apart."""
        rows, copies = rows.copy(), len(self.episodes)
        slots, copy = np.divmod(rows["lane"], len(own))
        rows["lane"], rows["episode"] = slots * copies + own.start + copy, rows["episode"] * copies + own.start
        return rows


def _in_order(lists: list[list[Any]], places: list[np.ndarray]) -> list[Any]:
    items = list(chain.from_iterable(lists))
    return [items[index] for index in np.concatenate(places).argsort().tolist()] if items else []


def _renumbered(samples: list[Sample], places: list[Any], rows: np.ndarray, by_episode: list[dict]) -> dict[int, Any]:
    """Of the episodes that began."""
    result: dict[int, Any] = {}
    for sample, at, own in zip(samples, places, by_episode, strict=True):
        if own:
            starts = sample.rows["t"] == 0
            numbers = zip(sample.rows["episode"][starts].tolist(), rows["episode"][at[starts]].tolist(), strict=True)
            result |= {new: own[old] for old, new in numbers}
    return result
