"""A team's rows, joined so that a lane is a copy of the game and a row is a step of all of its agents."""

import numpy as np

from paceline.data.recorder import view_columns
from paceline.data.spaces import Spaces
from paceline.data.trajectory import Trajectory, padded_length
from paceline.errors import PacelineError

ABSENT, PRESENT, JOINING = 0, 1, 2


def team_trajectory(rows: np.ndarray, joining: np.ndarray, copies: int, time: int, spaces: Spaces) -> Trajectory:
    """`joining` has the open rows of agents that are about to make their first move.

    An observation has "agents" (their views), "status" and "state". An absent agent's view is zeros. The reward is the
    agents' sum, and a row is terminated once no agent is left to earn more.
    """
    if (rows["closed"] != rows["step"]).any():
        raise PacelineError(
            "QMIX and VDN need a team whose agents all act at every step, and here some wait between their moves. "
            "Use MAPPO, PPO or DQN."
        )
    places, row_place = np.unique(rows["lane"] % copies << 44 | rows["step"], return_inverse=True)
    counts = np.bincount(places >> 44, minlength=copies)
    ranks = np.arange(len(places)) - (counts.cumsum() - counts)[places >> 44]
    shape = (padded_length(time, counts.max()) + 1, copies, spaces.team.size)
    grid, there = np.zeros(shape, rows.dtype), np.zeros(shape, bool)
    for some, times in ((rows, ranks[row_place]), (joining, counts[joining["lane"] % copies])):
        where = times, some["lane"] % copies, some["lane"] // copies
        grid[where], there[where] = some, True

    now, after, valid = grid[:-1], grid[1:], np.arange(shape[0] - 1)[:, None] < counts
    acts, game = there[:-1] & valid[..., None], np.where(there, grid["game"], -1).max(2, keepdims=True)
    stays, joins = acts & ~now["terminated"], there[1:] & (after["t"] == 0) & (game[1:] == game[:-1])
    status = np.where(acts, np.where(now["t"] == 0, JOINING, PRESENT), ABSENT).astype(np.int32)
    next_status = np.where(joins, JOINING, np.where(stays, PRESENT, ABSENT)).astype(np.int32)
    view, next_view = view_columns(spaces)
    next_views = np.zeros_like(now[next_view])
    next_views[stays], next_views[joins] = now[next_view][stays], after[view][joins]

    def observation(views: np.ndarray, status: np.ndarray, state: str) -> dict:
        states = np.take_along_axis(now[state], acts.argmax(2)[..., None, None], 2)[:, :, 0]
        return {"agents": spaces.view.layout.tree(views), "status": status, "state": states}

    return Trajectory(
        observation(now[view], status, "state"),
        spaces.actions.unit_tree(now["unit_action"]),
        (now["reward"] * acts).sum(2).astype(np.float32),
        observation(next_views, next_status, "next_state"),
        (status != PRESENT).all(2),
        (next_status == ABSENT).all(2),
        (acts & now["truncated"]).any(2),
        valid,
    )
