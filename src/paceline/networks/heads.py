"""Builds a network from its description: one of the heads, after a torso if it needs one."""

import math
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, Literal

import numpy as np

from paceline.data.layout import Path
from paceline.data.spaces import Spaces
from paceline.errors import PacelineError, name_of
from paceline.networks.actors import OwnActor, SquashedActor, StochasticActor
from paceline.networks.choices import Branching, Posterior
from paceline.networks.constrained import ConstrainedActor, ConstrainedChoice, DeterministicActor
from paceline.networks.distributional import Atoms, Implicit
from paceline.networks.encoders import Encoder, ImageEncoder, find_images
from paceline.networks.features import Inputs
from paceline.networks.layers import NoisyMLP, NormedMLP
from paceline.networks.memory import GRU, HEADS, LSTM, Attention, Memory
from paceline.networks.mlp import MLP, Activation, Dense
from paceline.networks.own import own_module
from paceline.networks.torso import Layered, Torso
from paceline.networks.values import Critics, QNetwork
from paceline.settings import Code, Settings, setting

Head = Literal[
    "stochastic", "squashed", "deterministic", "values", "dueling", "atoms", "implicit", "fractions", "branching",
    "posterior", "filtered", "generated", "vector", "critic",
]  # fmt: skip
_HEADS: dict[Head, Any] = {
    "stochastic": StochasticActor,
    "squashed": SquashedActor,
    "deterministic": DeterministicActor,
    "values": QNetwork,
    "dueling": QNetwork,
    "atoms": Atoms,
    "implicit": Implicit,
    "fractions": Implicit,
    "branching": Branching,
    "posterior": Posterior,
    "filtered": ConstrainedChoice,
    "generated": ConstrainedActor,
    # These two are for reward parts, and do not act.
    "vector": lambda architecture, _, inputs, rng: architecture.mlp(inputs, architecture.atoms, rng, output_gain=1),
    "critic": partial(Critics, count=1),
}
VALUE_HEADS = ("values", "dueling", "atoms", "implicit", "fractions", "branching")


@dataclass(frozen=True)
class Architecture(Settings):
    """All that a policy file needs to build its network again, but for the user's own functions."""

    head: Head
    hidden: tuple[int, ...]
    activation: Activation
    encoder: Encoder = "flat"
    memory: Memory | None = None
    memory_size: int = setting(64, "width of the memory", at_least=1, at_most=8_192)
    window: int = setting(16, "steps that attention sees", at_least=2, at_most=4_096)
    network: Code | None = None
    distribution: Literal["gaussian", "beta"] | Code = "gaussian"
    constraint: float = 0.0  # With BCQ's heads: how close to the logs it keeps.
    candidates: int = setting(1, "actions that a generated one is chosen from", at_least=1, at_most=1_000)
    atoms: int = setting(1, "outputs for each action, or of a vector", at_least=1, at_most=8_192)
    support: tuple[float, ...] = ()  # The lowest and the highest return, if those are fixed.
    dueling: bool = False  # Of a head with atoms.
    bins: int = setting(0, "values of each continuous entry, in a branching head", at_least=0, at_most=10_000)
    noisy: float = 0.0
    layer_norm: bool = False

    def build(self, spaces: Spaces, rng: np.random.Generator) -> Any:
        kind = OwnActor if callable(self.distribution) else _HEADS[self.head]
        if self.encoder == "flat" and self.memory is None and self.network is None:
            return kind(self, spaces, Inputs(spaces).width, rng)
        torso = self._torso(spaces, rng)
        return Layered(torso, kind(self, spaces, torso.width, rng))

    def mlp(self, inputs: int, outputs: int, rng: np.random.Generator, output_gain: float | None = None) -> Any:
        return self.layers((inputs, *self.hidden, outputs), rng, output_gain)

    def layers(self, sizes: tuple[int, ...], rng: np.random.Generator, output_gain: float | None = None) -> Any:
        mlp = MLP(sizes, self.activation, rng, output_gain)
        return NoisyMLP(mlp, self.noisy) if self.noisy else NormedMLP(mlp) if self.layer_norm else mlp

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


def usual_encoder(spaces: Spaces) -> Encoder:
    return "nature" if spaces.senses.images and find_images(spaces, surely=True) else "flat"
