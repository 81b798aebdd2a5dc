"""Chooses the copies and the sampler that suit an environment."""

from typing import Any

from paceline.collect.compiled import STEPS_A_CALL, CompiledCopies, CompiledSampler
from paceline.collect.sampler import BatchMode, Sampler
from paceline.envs.copies import Copies, Placement
from paceline.envs.source import EnvSource


def open_copies(source: EnvSource, placement: Placement, *, keep_infos: bool) -> Copies | CompiledCopies:
    if not placement.workers and source.kind == "compiled":
        return CompiledCopies(source, placement.envs, keep_infos=keep_infos)
    return Copies(source, placement, keep_infos=keep_infos)


def make_sampler(
    copies: Copies | CompiledCopies, actor: Any, batch_mode: BatchMode, *, keep_rows: bool, wait_for: int | None = None
) -> Sampler | CompiledSampler:
    if isinstance(copies, CompiledCopies):
        return CompiledSampler(copies, actor, batch_mode, STEPS_A_CALL, keep_rows=keep_rows, keep_raw=True)
    return Sampler(copies, actor, batch_mode, keep_rows=keep_rows, wait_for=wait_for)
