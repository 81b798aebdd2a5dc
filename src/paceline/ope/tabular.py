"""Fitted Q evaluation with a table, for logs that come back to the same few observations. It is exact for them."""

import numpy as np

from paceline.ope.evidence import FOLDS, Evidence, Fitted

RESAMPLES, LEAST_VISITS = 40, 8


def table_cells(logs: Evidence, features: np.ndarray, actions: np.ndarray) -> np.ndarray | None:
    """For each step, a number for its time and observation, which rises with time. None if too few are alike."""
    factors = np.random.default_rng(0).integers(2**63, size=features.shape[1], dtype=np.uint64) * 2 + 1
    hashes = (features.astype(np.float32) + 0.0).view(np.uint32) @ factors
    distinct, observation = np.unique(hashes, return_inverse=True)
    cells = np.unique(logs.t * len(distinct) + observation, return_inverse=True)[1]
    return cells if len(np.unique(cells * (actions.max() + 1) + actions)) * LEAST_VISITS <= len(cells) else None


def fit_table(
    logs: Evidence,
    cells: np.ndarray,
    actions: np.ndarray,
    chances: np.ndarray,
    folds: np.ndarray,
    rng: np.random.Generator,
) -> Fitted:
    """Its error is the spread of fits to resampled episodes (Hao et al., 2021)."""
    table, count = _Table(logs, cells, actions, chances), len(logs.lengths)
    q, v = np.zeros(len(cells)), np.zeros(len(cells))
    for fold in range(FOLDS):
        values, own = table.values(folds != fold), (folds == fold)[logs.episode]
        q[own], v[own] = values[cells[own], actions[own]], (values * table.chances).sum(1)[cells[own]]
    firsts = np.bincount(cells[logs.starts], minlength=len(table.chances)) / count
    resampled = [firsts @ (table.values(rng.poisson(1, count)) * table.chances).sum(1) for _ in range(RESAMPLES)]
    return Fitted(q, v, float(np.std(resampled, ddof=1)), 0.0, table.unseen())


class _Table:
    def __init__(self, logs: Evidence, cells: np.ndarray, actions: np.ndarray, chances: np.ndarray) -> None:
        self._logs, self._cells, self._width = logs, cells, chances.shape[1]
        self.chances = np.zeros((cells.max() + 1, self._width))
        self.chances[cells] = chances
        later = np.append(cells[1:], 0)
        later[logs.lasts] = len(self.chances)  # A cell that is worth nothing.
        self._pairs = cells * self._width + actions
        # Steps that are alike are counted together, so that a fit costs little for each step of the horizon.
        moves, self._move = np.unique(self._pairs * (len(self.chances) + 1) + later, return_inverse=True)
        self._from, self._to = np.divmod(moves, len(self.chances) + 1)
        times = np.zeros(len(self.chances), np.int64)
        times[cells] = logs.t
        cell_edges = np.searchsorted(times, np.arange(logs.lengths.max() + 1))
        move_edges = np.searchsorted(self._from, cell_edges * self._width)
        self._layers = [
            (slice(*cell_edges[t : t + 2]), slice(*move_edges[t : t + 2])) for t in range(len(cell_edges) - 1)
        ]

    def values(self, episode_weights: np.ndarray) -> np.ndarray:
        """`[cell, action]`. One that was not seen gets its cell's mean, or its time's."""
        logs, weights = self._logs, episode_weights[self._logs.episode].astype(np.float64)
        counts = np.bincount(self._pairs, weights, self.chances.size).reshape(self.chances.shape)
        values = np.bincount(self._pairs, weights * logs.rewards, self.chances.size).reshape(self.chances.shape)
        moves, worth = np.bincount(self._move, weights), np.zeros(len(values) + 1)
        for cells, own in reversed(self._layers):
            totals, seen = values[cells], counts[cells]
            np.add.at(values.reshape(-1), self._from[own], logs.gamma * moves[own] * worth[self._to[own]])
            in_cell = seen.sum(1, keepdims=True)
            usual = np.where(
                in_cell > 0, totals.sum(1, keepdims=True) / np.maximum(in_cell, 1), totals.sum() / max(seen.sum(), 1)
            )
            values[cells] = np.where(seen > 0, totals / np.maximum(seen, 1), usual)
            worth[cells] = (values[cells] * self.chances[cells]).sum(1)
        return values

    def unseen(self) -> float:
        """The share of the target's own steps whose action the logs have fewer than 3 times there."""
        counts = np.bincount(self._pairs, minlength=self.chances.size)
        onward = np.bincount(self._move) / counts[self._from] * self.chances.ravel()[self._from] * self._logs.gamma
        visits = np.bincount(self._cells[self._logs.starts], minlength=len(self.chances) + 1).astype(np.float64)
        for _, own in self._layers:
            np.add.at(visits, self._to[own], visits[self._from[own] // self._width] * onward[own])
        return float(visits[:-1] @ (self.chances * (counts.reshape(self.chances.shape) < 3)).sum(1) / visits[:-1].sum())
