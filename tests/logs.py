"""For tests of logged experience."""

import json
from pathlib import Path

import numpy as np
import pytest

DATA = Path(__file__).resolve().parent.parent.parent / "shared/data"
needs_data = pytest.mark.skipif(not DATA.exists(), reason="the sample logs in ../shared/data are absent")


def facts():
    return json.loads((DATA / "facts.json").read_text()) if DATA.exists() else {"absent": None}


def outline(dataset, digits=9):
    """Each episode's observations, actions, rewards and ending, as lists."""
    return [
        (
            *(
                np.round(x.astype(float).ravel(), digits).tolist()
                for x in (each.observations, each.actions, each.rewards)
            ),
            "terminated" if each.terminated else "truncated",
        )
        for each in dataset
    ]


def small_blocks(monkeypatch, size):
    """So that small data takes the path of large data."""
    monkeypatch.setattr("paceline.formats.blocks.MOST_BYTES_IN_MEMORY", 0)
    for module in ("blocks", "arrays"):
        monkeypatch.setattr(f"paceline.formats.{module}.BLOCK_BYTES", size)
    for module in ("text", "arrow"):
        monkeypatch.setattr(f"paceline.formats.{module}.BLOCK_BYTES", max(size, 200))
