"""The natural policy gradient (Kakade, 2001), with steps of a fixed divergence (Rajeswaran et al., 2017, eq. 5)."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from paceline.algorithms.natural import Natural


@dataclass(frozen=True, kw_only=True)
class NPG(Natural):
    """On-policy, for any action space. Its actor has no learning rate to tune."""

    def step_share(self, surrogate: Any, limit: Any) -> Any:
        return np.float32(1)
