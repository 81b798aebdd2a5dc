"""An observation space and an action space: compared, hashed and stored together."""

import json
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from paceline.data.actions import Actions
from paceline.data.layout import Layout
from paceline.data.view import Senses, View
from paceline.errors import PacelineError, name_of
from paceline.files.plain import decode, encode

# A file that names no senses is of a policy that has none.
_NO_SENSES: dict[str, Any] = {
    "preprocess": [],
    "mask": None,
    "previous_action": False,
    "previous_reward": False,
    "images": False,
}


class Team(NamedTuple):
    """In a game, the agents that one policy plays."""

    size: int = 0  # 0 outside a game.
    state_width: int = 0  # Of the game's global state, if the algorithm needs it.


ALONE = Team()


class Spaces:
    """`observation` and `action` are Gymnasium's spaces; `observations` and `actions` lay their values out.

    `view` is what a policy with these `senses` makes of an observation.
    """

    def __init__(self, observation: Space, action: Space, senses: Senses | None = None, team: Team = ALONE) -> None:
        self.observation, self.action, self.team = observation, action, team
        self.roster: Any = getattr(observation, "roster", None)  # If these are a whole game's.
        self.observations, self.actions = Layout(observation, "observation"), Actions(action)
        self.senses = (senses or Senses()).located(observation)
        self.view = View(self.observations, self.actions, self.senses)
        self._key = json.dumps(self.to_json()), tuple(id(step) for step in self.senses.preprocess if callable(step))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Spaces) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return f"Spaces({self.observation}, {self.action})"

    def __reduce__(self) -> tuple[type, tuple]:
        return Spaces, (self.observation, self.action, self.senses, self.team)

    @classmethod
    def raw(cls, observation: Space, action: Space) -> Self:
        """An environment's own, where a mask is one more part of the observation."""
        return cls(observation, action, Senses(mask=None))

    def sensing(self, senses: Senses | None = None, **changes: Any) -> "Spaces":
        return Spaces(self.observation, self.action, replace(senses or self.senses, **changes), self.team)

    def to_json(self) -> dict[str, Any]:
        steps = [{"object": name_of(step)} if callable(step) else str(step) for step in self.senses.preprocess]
        described = {"observation": _describe(self.observation), "action": _describe(self.action)}
        senses = {name: value for name, value in vars(self.senses).items() if name != "agents" or value}
        return encode(described | {"senses": senses | {"preprocess": steps}})

    @staticmethod
    def stored_senses(stored: dict[str, Any]) -> dict[str, Any]:
        return stored.get("senses", _NO_SENSES)

    @classmethod
    def from_json(cls, stored: dict[str, Any], functions: Iterable[Any] = ()) -> Self:
        """`functions` take the places of the user's own preprocessors, in order."""
        senses, own = cls.stored_senses(stored), iter(functions)
        steps: Any = [step if isinstance(step, str) else next(own, None) for step in senses["preprocess"]]
        observation, action = (_build(decode(stored[name])) for name in ("observation", "action"))
        return cls(observation, action, Senses(**decode(senses) | {"preprocess": steps}))

    def mismatch(self, other: "Spaces") -> str | None:
        """Which space a policy for these would misread. An observation's bounds do not matter to it."""
        for kind, bounds in (("observation", False), ("action", True)):
            ours, theirs = (_meaning(_describe(getattr(each, kind)), bounds) for each in (self, other))
            if ours != theirs:
                return kind
        return None

    def require_match(self, other: "Spaces", owner: str, other_owner: str) -> None:
        if self.roster and other.roster:
            self.roster.require_match(other.roster, owner, other_owner)
        elif kind := "observation" if self.roster or other.roster else self.mismatch(other):
            raise PacelineError(
                f"{owner} has the {kind} space {getattr(self, kind)}, but {other_owner} has {getattr(other, kind)}. "
                "Use an environment with the same spaces."
            )


def _describe(space: Space) -> dict[str, Any]:
    if isinstance(space, Dict):
        return {"kind": "Dict", "parts": [[key, _describe(space[key])] for key in sorted(space.spaces)]}
    if isinstance(space, Tuple):
        return {"kind": "Tuple", "parts": [[index, _describe(part)] for index, part in enumerate(space)]}
    common = {"shape": [int(size) for size in space.shape or ()], "dtype": np.dtype(space.dtype).name}
    if isinstance(space, Box):
        return {"kind": "Box", "low": _bound(space.low), "high": _bound(space.high)} | common
    if isinstance(space, Discrete):
        return {"kind": "Discrete", "n": int(space.n), "start": int(space.start)} | common
    if isinstance(space, MultiDiscrete):
        return {"kind": "MultiDiscrete", "n": space.nvec.tolist(), "start": space.start.tolist()} | common
    return {"kind": "MultiBinary"} | common


def _bound(values: np.ndarray) -> Any:
    return values.flat[0].item() if (values == values.flat[0]).all() else values.tolist()


def _build(stored: dict[str, Any]) -> Space:
    match stored["kind"]:
        case "Dict":
            return Dict({key: _build(part) for key, part in stored["parts"]})
        case "Tuple":
            return Tuple([_build(part) for _, part in stored["parts"]])
        case "Box":
            low, high = (np.full(stored["shape"], stored[end], stored["dtype"]) for end in ("low", "high"))
            return Box(low, high, dtype=stored["dtype"])
        case "Discrete":
            return Discrete(stored["n"], start=stored["start"], dtype=stored["dtype"])
        case "MultiDiscrete":
            return MultiDiscrete(stored["n"], stored["dtype"], start=stored["start"])
    return MultiBinary(stored["shape"][0] if len(stored["shape"]) == 1 else stored["shape"])


def _meaning(stored: dict[str, Any], bounds: bool) -> Any:
    if "parts" in stored:
        return [(key, _meaning(part, bounds)) for key, part in stored["parts"]]
    if stored["kind"] != "Box":
        return stored | {"dtype": None}
    with np.errstate(over="ignore"):
        ends = [np.float32(stored[end]).tolist() for end in ("low", "high") if bounds]
    return stored["shape"], np.dtype(stored["dtype"]).kind, ends
