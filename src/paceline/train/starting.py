"""Starts an algorithm from a saved policy, or from what a dataset shows of its observations."""

from dataclasses import replace
from os import PathLike
from typing import Any

import jax
import numpy as np

from paceline.data.logged import logged_views, step_slots
from paceline.errors import PacelineError, name_of
from paceline.formats.dataset import Dataset
from paceline.maths.compiling import jit
from paceline.networks.heads import VALUE_HEADS
from paceline.networks.packed import Packed
from paceline.policy.agent import Agent, load
from paceline.policy.policy import Policy, with_policies
from paceline.policy.storage import describe
from paceline.settings import fields_of

_ROWS_AT_ONCE, _BYTES_AT_ONCE = 8_192, 8_000_000


def checked_init(init: Any, algorithm: Any) -> tuple[Agent, Any]:
    """The policy, and the algorithm with its network: it takes on each such setting that it left at its default."""
    if isinstance(init, str | PathLike):
        own = {name: code for name in ("network", "distribution") if callable(code := getattr(algorithm, name, None))}
        init = load(init, **own, preprocess=[step for step in getattr(algorithm, "preprocess", ()) if callable(step)])
    if not isinstance(init, Agent):
        raise PacelineError(f"init must be a policy file or an Agent, got {init!r:.80}.")
    senses, architecture = init.policy.spaces.senses, getattr(init.policy.network.outline, "architecture", None)
    had = {name: getattr(senses, name) for name in ("preprocess", "previous_action", "previous_reward")}
    had |= {"masks": bool(senses.mask)}
    if architecture is not None:
        names = ("hidden", "activation", "encoder", "memory", "memory_size", "window", "network", "distribution")
        had |= {name: getattr(architecture, name) for name in names} | {
            "dueling": architecture.head == "dueling" or architecture.dueling
        }
        had |= {"atoms": architecture.atoms} if architecture.head in VALUE_HEADS and architecture.atoms > 1 else {}
        had |= dict(zip(("v_min", "v_max"), architecture.support, strict=False)) | (
            {"bins": architecture.bins} if architecture.bins else {}
        )
        had |= {"distribution": "squashed"} if architecture.head == "squashed" and name_of(algorithm) == "BC" else {}
    unset = [name for name, field in fields_of(algorithm).items() if getattr(algorithm, name) == field.default]
    taken = {name: had[name] for name in unset if name in had}
    return init, replace(algorithm, **taken) if taken else algorithm


def starting_from(init: Policy, state: Any, blank: Policy, algorithm: str) -> Any:
    """`state` with the weights and normaliser of `init`, in its policy and in any target network for it."""
    blank.spaces.require_match(init.spaces, "This run", "the policy in init")
    wanted, found = (each["network"] | each["spaces"]["senses"] for each in (describe(blank), describe(init)))
    if name := next((name for name in wanted | found if wanted.get(name) != found.get(name)), None):
        advice = "Use an algorithm with that kind of policy." if name == "head" else "Leave that setting out."
        raise PacelineError(
            f"The policy in init has {name}={found.get(name)}, and {algorithm} has {wanted.get(name)}. {advice}"
        )
    network = Packed.from_named(blank.network.packing, init.network.named())

    def is_copy(node: Any) -> bool:
        return node is blank.network

    state = jax.tree.map(lambda node: network if is_copy(node) else node, state, is_leaf=is_copy)
    return with_policies(state, lambda policy: replace(policy, normalizer=jax.device_get(init.normalizer)))


def having_read(state: Any, policy: Policy, datasets: list[Dataset]) -> Any:
    """`state` with its normaliser fitted to all of the data."""
    if policy.normalizer is None:
        return state
    see, spaces = jit(Policy.having_seen, "medium"), policy.spaces
    size = int(np.clip(_BYTES_AT_ONCE // spaces.view.layout.dtype.itemsize, 1, _ROWS_AT_ONCE))
    for block in (block for dataset in datasets for block in dataset.blocks()):
        views, slots = logged_views(spaces, block, stacked=True), step_slots(block)
        for start in range(0, len(slots), size):
            rows = np.arange(start, start + size)
            policy = see(policy, spaces.view.layout.tree(views[slots.take(rows, mode="clip")]), rows < len(slots))
    return with_policies(state, lambda own: replace(own, normalizer=policy.normalizer))
