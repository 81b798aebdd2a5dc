"""Rows as `[time, lane]` arrays: what algorithms learn from."""

from typing import Any, NamedTuple

import numpy as np

from paceline.data.layout import Tree
from paceline.data.recorder import view_columns
from paceline.data.spaces import Spaces

LEAST_ERROR = 1e-6  # Added to each, so that prioritised replay can draw a row that has none.


class Trajectory(NamedTuple):
    """One row for each action. A lane is one agent of one environment copy, or one draw from replay."""

    observation: Tree  # The policy's view, which `Policy.features` reads.
    action: Tree  # In the policy's units: in [-1, 1] before clipping, or choices counted from 0.
    reward: Any
    next_observation: Tree  # At an episode's end, its final observation and never the next reset's.
    first: Any  # The row does not follow on from the one before it.
    terminated: Any
    truncated: Any
    valid: Any  # False for padding, which comes after a lane's rows. Every reduction is masked by it.
    weight: Any = None  # From prioritised replay: each lane's importance weight.
    carry: Any = None  # With memory: the carry before each row, or from replay only that before `burn_in`.
    burn_in: Any = None  # From replay with memory: the views of the rows before these, and which are real.
    state: Any = None  # In a game, if the algorithm needs it: the global state at the observation, as a vector.
    next_state: Any = None
    log_prob: Any = None  # If an older policy acted: as `Policy.log_prob` gave it then, or NaN where not known.
    error: Any = None  # For prioritised replay: the size of each row's error as it was collected, or 0 if not known.


def arrange(rows: np.ndarray, lanes: int, time: int) -> tuple[np.ndarray, np.ndarray]:
    """The recorder's rows as a `[time, lane]` grid, padded at the end of each lane, and which cells are real."""
    order = np.argsort(rows["lane"], kind="stable")
    counts = np.bincount(rows["lane"], minlength=lanes)
    time = padded_length(time, counts.max())
    valid = np.arange(time)[:, None] < counts
    grid = np.zeros((time, lanes), rows.dtype)
    opaque = f"V{rows.itemsize}"  # Far quicker to copy than field by field.
    grid.view(opaque).T[valid.T] = rows.view(opaque)[order]
    return grid, valid


def padded_length(time: int, longest: int) -> int:
    """`time` grows by a quarter, or else doubles until `longest` fits, so that compiled code meets few shapes."""
    if time < longest <= time + time // 4:
        time += time // 4
    while time < longest:
        time *= 2
    return time


def ranks_in_lanes(lanes: np.ndarray) -> np.ndarray:
    """For each row, how many of its lane come before it."""
    counts, ranks = np.bincount(lanes), np.empty(len(lanes), np.int32)
    ranks[np.argsort(lanes, kind="stable")] = np.arange(len(lanes)) - (counts.cumsum() - counts).repeat(counts)
    return ranks


def to_trajectory(grid: np.ndarray, valid: np.ndarray, spaces: Spaces, *, lagging: bool = False) -> Trajectory:
    view, next_view = (spaces.view.layout.tree(grid[name]) for name in view_columns(spaces))
    return Trajectory(
        view,
        spaces.actions.unit_tree(grid["unit_action"]),
        grid["reward"].astype(np.float32),
        next_view,
        grid["t"] == 0,
        grid["terminated"].copy(),
        grid["truncated"].copy(),
        valid,
        log_prob=grid["log_prob"].astype(np.float32) if lagging else None,
        error=grid["error"].copy() if "error" in (grid.dtype.names or ()) else None,
        **{name: grid[name].copy() for name in ("state", "next_state") if spaces.team.state_width},
    )
