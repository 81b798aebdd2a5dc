"""Builds a network from its description: one of the heads, after a torso if it needs one."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

import numpy as np

from paceline.data.layout import Path
from paceline.data.spaces import Spaces
from paceline.errors import PacelineError, name_of
from paceline.networks.actors import OwnActor, SquashedActor, StochasticActor
from paceline.networks.constrained import ConstrainedActor, ConstrainedChoice, DeterministicActor
from paceline.networks.encoders import Encoder, ImageEncoder, find_images
from paceline.networks.features import Inputs
from paceline.networks.memory import GRU, HEADS, LSTM, Attention, Memory
from paceline.networks.mlp import MLP, Activation, Dense
from paceline.networks.own import own_module
from paceline.networks.torso import Layered, Torso
from paceline.networks.values import QNetwork
from paceline.settings import Code, Settings, setting


@dataclass(frozen=True)
class Architecture(Settings):
    """All that a policy file needs to build its network again, but for the user's own functions."""

    head: Literal["stochastic", "squashed", "values", "dueling", "deterministic", "filtered", "generated"]
    hidden: tuple[int, ...]
    activation: Activation
    encoder: Encoder = "flat"
    memory: Memory | None = None
    memory_size: int = setting(64, "width of the memory", at_least=1, at_most=8_192)
    window: int = setting(16, "steps that attention sees", at_least=2, at_most=4_096)
    network: Code | None = None
    distribution: Literal["gaussian", "beta"] | Code = "gaussian"
    constraint: float = 0.0  # With the last two heads: how close to the logs it keeps.
    candidates: int = setting(1, "actions that a generated one is chosen from", at_least=1, at_most=1_000)

    def build(self, spaces: Spaces, rng: np.random.Generator) -> Any:
        kinds: Any = {"stochastic": StochasticActor, "squashed": SquashedActor, "deterministic": DeterministicActor}
        kinds |= {"filtered": ConstrainedChoice, "generated": ConstrainedActor}
        kind = OwnActor if callable(self.distribution) else kinds.get(self.head, QNetwork)
        if self.encoder == "flat" and self.memory is None and self.network is None:
            return kind(self, spaces, Inputs(spaces).width, rng)
        torso = self._torso(spaces, rng)
        return Layered(torso, kind(self, spaces, torso.width, rng))

    def mlp(self, inputs: int, outputs: int, rng: np.random.Generator, output_gain: float | None = None) -> MLP:
        return MLP((inputs, *self.hidden, outputs), self.activation, rng, output_gain)

    def to_json(self) -> dict[str, Any]:
        """Those settings that are not at their default."""
        values = {field.name: value for field in fields(self) if (value := getattr(self, field.name)) != field.default}
        return {name: {"object": name_of(value)} if callable(value) else value for name, value in values.items()}

    def _torso(self, spaces: Spaces, rng: np.random.Generator) -> Torso:
        gain = math.sqrt(2) if self.head == "stochastic" else None
        images: tuple[Path, ...] = ()
        if self.encoder != "flat":
            images = find_images(spaces, surely=True) or find_images(spaces, surely=False)
        if self.network is not None:
            torso = Torso([], own_module(self.network, spaces.view.seen.space, rng=rng), None, None, spaces, images)
        elif self.encoder != "flat" and not images:
            raise PacelineError(f"The {self.encoder} encoder needs an image, and {spaces.observation} has none.")
        else:
            encoders = [ImageEncoder(self.encoder, spaces, path, rng, gain) for path in images]
            torso = Torso(encoders, None, None, None, spaces, images)
        if self.memory is None:
            return torso
        size = self.memory_size
        if self.memory == "attention" and size % HEADS:
            raise PacelineError(f"Attention has {HEADS} heads, so memory_size must be a multiple of that, got {size}.")
        entry = Dense(torso.width, size, rng, math.sqrt(2))
        core = (
            Attention(size, rng, self.window)
            if self.memory == "attention"
            else {"gru": GRU, "lstm": LSTM}[self.memory](size, rng)
        )
        return replace(torso, entry=entry, core=core)
