"""`record`: a policy's episodes, written as they are played."""

from collections.abc import Iterator
from os import PathLike
from typing import Any

from paceline.collect.collector import Collector
from paceline.data.stats import Stats
from paceline.errors import PacelineError
from paceline.formats.blocks import BLOCK_BYTES, Block, block_of
from paceline.formats.dataset import Format, writable, write_blocks
from paceline.formats.description import Description
from paceline.settings import checked


def record(
    agent: Any,
    env: Any = None,
    episodes: int = 10,
    *,
    out: str | PathLike[str],
    format: Format | None = None,
    overwrite: bool = False,
    **options: Any,
) -> Stats:
    """Takes `Collector`'s options. Only logs made with `explore=True` can score other policies."""
    episodes, returns, lengths = checked("episodes", episodes, int, at_least=1), list[float](), list[int]()
    writable(out, format, overwrite=overwrite)

    def blocks(collector: Collector) -> Iterator[Block]:
        count = collector.envs
        while left := episodes - len(returns):
            block = block_of((collected := collector.collect(episodes=min(count, left))).episodes)
            returns.extend(collected.stats.returns)
            lengths.extend(collected.stats.lengths)
            size = block.observation.nbytes + 100 * len(block.reward)
            count = collector.envs * max(BLOCK_BYTES * len(block.length) // size // collector.envs, 1)
            yield block

    with Collector(env, agent, **options) as collector:
        if collector.spaces.roster:
            raise PacelineError("record is for one agent. From a game, make a Dataset of each episode's agents[id].")
        write_blocks(out, format, Description(collector.spaces), blocks(collector), overwrite=overwrite)
    return Stats.of(sum(lengths), returns, lengths)
