"""A policy's views of logged episodes, made for all steps at once."""

from typing import Any

import numpy as np

from paceline.data.layout import Tree, field
from paceline.data.masks import MASK
from paceline.data.spaces import Spaces
from paceline.errors import PacelineError


def logged_views(spaces: Spaces, block: Any, *, stacked: bool) -> np.ndarray:
    """One for each of a block's observations, with each episode's final one after its steps'.

    Unless `stacked`, only the newest frame of a stack is right.
    """
    view, observations = spaces.view, block.observations()
    if view.is_raw:
        return observations
    ends, masks = block.length.cumsum(), None
    if view.info_masks:
        if block.mask is None or block.mask.shape[1] != view.info_masks.size:
            raise PacelineError(f"The policy needs an {MASK} of {view.info_masks.size} entries, which the data lacks.")
        masks = np.insert(block.mask.astype(np.uint8), ends, 1, axis=0)
    views, starts = view.first_rows(observations, masks), block.starts + np.arange(len(ends))
    if view.previous_size:
        unit = spaces.actions.fields(spaces.actions.to_unit(block.action))
        later = np.delete(np.arange(len(views)), starts)
        views["previous"][later] = view.previous(views["previous"][later], unit, block.reward.astype(np.float32))
    if stacked and view.stack > 1:
        earlier = np.maximum(
            np.arange(len(views))[:, None] - np.arange(view.stack)[::-1], starts.repeat(block.length + 1)[:, None]
        )
        for path, _ in view.frames.leaves:
            stack = field(views["observation"], path)
            stack[...] = stack[:, -1][earlier]
    return views


def unit_actions(spaces: Spaces, block: Any, views: np.ndarray) -> Tree:
    """`views` are those of its steps."""
    unit = spaces.actions.unit_tree(spaces.actions.to_unit(block.action))
    if (masks := spaces.view.masks) and not (allowed := masks.allows(views[MASK], unit)).all():
        raise PacelineError(
            f"The data has an action that its {MASK} forbids, at step {block.t[allowed.argmin()]} of an episode."
        )
    return unit


def step_slots(block: Any) -> np.ndarray:
    """Where each step's own observation is among the block's."""
    return np.arange(len(block.reward)) + np.arange(len(block.length)).repeat(block.length)
