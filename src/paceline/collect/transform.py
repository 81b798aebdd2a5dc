"""Hands a round's rows to the batch hooks, and takes back what they changed."""

import numpy as np

from paceline.collect.callback import Hooks
from paceline.data.batch import DEFAULT_POLICY, Batch
from paceline.data.layout import FLOAT32_MAX, MisfitError, pack_reward
from paceline.data.spaces import Spaces
from paceline.errors import PacelineError


def run_batch_hooks(hooks: Hooks, rows: np.ndarray) -> Batch:
    if hooks["on_sample_end"]:
        seen = Batch.from_rows(rows)
        for values in seen.policies[DEFAULT_POLICY].values():
            values.flags.writeable = False
        for hook in hooks["on_sample_end"]:
            hook(seen)
    batch = Batch.from_rows(rows)
    for hook in hooks["transform"]:
        name, batch = getattr(hook, "__qualname__", "transform"), hook(batch)
        if not isinstance(batch, Batch):
            raise PacelineError(f"{name} must return the batch, but returned {batch!r:.80}.")
        for column, values in batch.policies[DEFAULT_POLICY].items():
            if np.shape(values)[:1] != (len(rows),):
                raise PacelineError(
                    f"{name} must keep all {len(rows)} rows, but {column!r} has shape {np.shape(values)}."
                )
    return batch


def take_back(batch: Batch, rows: np.ndarray, spaces: Spaces) -> None:
    """Writes a transformed batch into the rows that it was made from, checked as an environment's output is."""
    try:
        if not (np.abs(reward := np.asarray(batch["reward"], np.float64)) <= FLOAT32_MAX).all() or reward.ndim != 1:
            reward = np.array([pack_reward(each) for each in reward])
        rows["reward"], rows["terminated"], rows["truncated"] = reward, batch["terminated"], batch["truncated"]
        for name in ("observation", "next_observation"):
            if not np.array_equal(batch[name], rows[name]):
                rows[name] = spaces.observations.stack(batch[name])
        if not np.array_equal(batch["action"], rows["action"]):
            action = spaces.actions.stack(batch["action"])
            changed = (action != rows["action"]).reshape(len(rows), -1).any(1)
            rows["unit_action"][changed] = spaces.actions.to_unit(action[changed])
    except MisfitError as error:
        raise PacelineError(f"After a callback's transform, {error}. Fix the callback.") from None
