"""A run's logged data: its sources, their shares of each batch, and the spaces that they are put in."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from paceline.envs.source import EnvSource
from paceline.errors import PacelineError
from paceline.formats.dataset import Dataset, warn_of_doubts
from paceline.formats.description import Description
from paceline.formats.reading import load_logs, read_again
from paceline.policy.agent import Agent
from paceline.settings import checked

ENV = "env"


@dataclass(frozen=True)
class Feed:
    described: Description
    datasets: list[Dataset]  # In the described spaces.
    shares: list[float]
    env_share: float
    stored: list[dict[str, Any]]
    demonstrates: bool = False  # The logs are a stream of their own, beside fresh steps.

    @property
    def collects(self) -> bool:
        return self.demonstrates or self.env_share > 0

    def rows(self, batch: int) -> list[int]:
        """Of each batch, for each dataset. The rest are the environment's."""
        shares = np.array([*self.shares, self.env_share])
        rows = np.diff(np.round(shares.cumsum() * batch), prepend=0).astype(int)
        if (rows[shares > 0] == 0).any():
            raise PacelineError(
                f"A share of {shares[shares > 0].min():.3g} has no row in a batch of {batch}. Raise batch."
            )
        return rows[:-1].tolist()


def read_feed(data: Any, source: EnvSource | None, init: Agent | None) -> Feed:
    """`source` is any environment that the policy will meet, whose spaces and time limit then apply."""
    shares = dict(data) if isinstance(data, Mapping) else None
    env_share = checked("The share of env", shares.pop(ENV, 0), float, at_least=0) if shares else 0.0
    listed = isinstance(data, list | tuple) and any(isinstance(part, Dataset) for part in data)
    sources = list(shares) if shares is not None else list(data) if listed else [data]
    if not sources:
        raise PacelineError("data names no logs. To learn from the environment alone, leave it out.")
    described, limit = None if init is None else Description.of_agent(init), None
    if source:
        spaces, limit = source.describe()
        if spaces.roster:
            raise PacelineError(f"data is for one agent's policy, and {source.name} is a game.")
        described = Description(spaces, init.table if init else None)
    if described is None and len(sources) > 1 and not any(isinstance(part, Dataset) for part in sources):
        described = _loaded(
            [each for part in sources for each in (part if isinstance(part, tuple) else [part])], None
        ).described

    originals = [_loaded(part, described) for part in sources]
    datasets = [originals[0].fitted(described or originals[0].described, step_limit=limit)]
    datasets += [dataset.fitted(datasets[0].described, step_limit=limit) for dataset in originals[1:]]
    for dataset in datasets:
        warn_of_doubts(dataset)
    weights = [dataset.steps for dataset in datasets]
    if shares:
        weights = [checked(f"The share of {part}", share, float, above=0) for part, share in shares.items()]
    total = sum(weights) + env_share
    stored = [
        dataset_to_json(dataset) | {"share": weight / total} for dataset, weight in zip(originals, weights, strict=True)
    ]
    stored += [{"recipe": ENV, "checksum": ENV, "share": env_share / total}] * (env_share > 0)
    return Feed(datasets[0].described, datasets, [weight / total for weight in weights], env_share / total, stored)


def dataset_to_json(dataset: Dataset) -> dict[str, Any]:
    return {"recipe": dataset.recipe, "checksum": dataset.checksum}


def dataset_from_json(stored: dict[str, Any], owner: str, argument: str) -> Any:
    if stored["recipe"] == ENV:
        return ENV
    if stored["recipe"] is None:
        raise PacelineError(f"{owner} had data that is in no file. Pass {argument}= again.")
    if (dataset := read_again(stored["recipe"])).checksum != stored["checksum"]:
        raise PacelineError(
            f"{owner} had other data than is now in {stored['recipe']['files'][0]}. "
            f"Restore the files, or pass {argument}= to go on with other data."
        )
    return dataset


def _loaded(source: Any, described: Description | None) -> Dataset:
    if isinstance(source, Dataset):
        return source
    table = described.table if described else None
    # Where the actions are known now, one that is not among them is reported with its line.
    known = described if described and "action" not in described.guessed and not (table and table.actions) else None
    return load_logs(source, {}, None, known.spaces.action if known else None, table)
