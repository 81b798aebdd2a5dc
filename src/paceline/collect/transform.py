"""Hands a round's rows to the batch hooks, and takes back what they changed."""

from functools import partial

import numpy as np

from paceline.collect.callback import Hooks
from paceline.collect.sampler import Sample
from paceline.data.batch import Batch, Columns
from paceline.data.layout import FLOAT32_MAX, MisfitError, branch, field, pack_reward
from paceline.data.masks import MASK
from paceline.data.spaces import Spaces
from paceline.errors import PacelineError


def run_batch_hooks(hooks: Hooks, sample: Sample) -> Batch:
    make_batch = sample.games.batch if sample.games else partial(Batch.from_rows, sample.rows)
    if hooks["on_sample_end"]:
        seen = make_batch()
        for values in (values for columns in seen.policies.values() for values in columns.values()):
            values.flags.writeable = False
        for hook in hooks["on_sample_end"]:
            hook(seen)
    batch = make_batch()
    counts = {policy: len(columns["step"]) for policy, columns in batch.policies.items()}
    for hook in hooks["transform"]:
        name, batch = getattr(hook, "__qualname__", "transform"), hook(batch)
        if not isinstance(batch, Batch):
            raise PacelineError(f"{name} must return the batch, but returned {batch!r:.80}.")
        if batch.policies.keys() != counts.keys():
            raise PacelineError(f"{name} must keep the policies {list(counts)}, but gave {list(batch.policies)}.")
        for policy, count in counts.items():
            for column, values in batch.policies[policy].items():
                if np.shape(values)[:1] != (count,):
                    raise PacelineError(
                        f"{name} must keep all {count} rows, but {column!r} has shape {np.shape(values)}."
                    )
    return batch


def take_back(batch: Columns, rows: np.ndarray, spaces: Spaces) -> None:
    """Writes a transformed batch into the rows that it was made from, checked as an environment's output is."""
    try:
        if not (np.abs(reward := np.asarray(batch["reward"], np.float64)) <= FLOAT32_MAX).all() or reward.ndim != 1:
            reward = np.array([pack_reward(each) for each in reward])
        rows["reward"], rows["terminated"], rows["truncated"] = reward, batch["terminated"], batch["truncated"]
        seen_anew = False
        for name in ("observation", "next_observation"):
            if not np.array_equal(batch[name], rows[name]):
                rows[name] = spaces.observations.stack(batch[name])
                seen_anew = not spaces.view.is_raw
        if seen_anew:
            _remake_views(rows, spaces)
        if not np.array_equal(batch["action"], rows["action"]):
            action = spaces.actions.stack(batch["action"])
            changed = (action != rows["action"]).reshape(len(rows), -1).any(1)
            rows["unit_action"][changed] = spaces.actions.to_unit(action[changed])
            rows["log_prob"][changed] = np.nan
            masks = spaces.view.masks
            if masks and not masks.allows(rows["view"][MASK], spaces.actions.fields(rows["unit_action"])).all():
                raise MisfitError(f"an action is one that its {MASK} forbids")
    except MisfitError as error:
        raise PacelineError(f"After a callback's transform, {error}. Fix the callback.") from None


def _remake_views(rows: np.ndarray, spaces: Spaces) -> None:
    """From changed observations. Masks stay as acting had them, and so do stacked frames from before this round."""
    view = spaces.view
    frames, next_frames = (
        view.frame(spaces.observations.fields(rows[name])) for name in ("observation", "next_observation")
    )
    order, before = np.argsort(rows["episode"], kind="stable"), np.full(len(rows), -1)
    follows = rows["episode"][order[1:]] == rows["episode"][order[:-1]]
    before[order[1:][follows]] = order[:-1][follows]
    for path, _ in view.frames.leaves:
        stack, next_stack = (field(rows[name]["observation"], path) for name in ("view", "next_view"))
        if view.stack == 1:
            stack, next_stack = stack[:, None], next_stack[:, None]
        stack[:, -1] = branch(frames, path)
        for place in reversed(range(view.stack - 1)):
            stack[before >= 0, place] = stack[before[before >= 0], place + 1]
            stack[rows["t"] == 0, place] = stack[rows["t"] == 0, -1]
        next_stack[:, :-1], next_stack[:, -1] = stack[:, 1:], branch(next_frames, path)
