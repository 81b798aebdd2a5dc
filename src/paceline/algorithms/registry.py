"""Algorithms by name, and their settings as JSON."""

import re
from collections.abc import Collection
from dataclasses import MISSING
from typing import Any

from paceline.algorithms.a2c import A2C
from paceline.algorithms.apex import ApeX
from paceline.algorithms.appo import APPO
from paceline.algorithms.base import Algorithm
from paceline.algorithms.bc import BC
from paceline.algorithms.bcq import BCQ
from paceline.algorithms.bdq import BDQ
from paceline.algorithms.c51 import C51
from paceline.algorithms.cql import CQL
from paceline.algorithms.crossq import CrossQ
from paceline.algorithms.crr import CRR
from paceline.algorithms.ddpg import DDPG
from paceline.algorithms.discrete_sac import DiscreteSAC
from paceline.algorithms.dqfd import DQfD
from paceline.algorithms.dqn import DQN
from paceline.algorithms.fqf import FQF
from paceline.algorithms.gail import GAIL
from paceline.algorithms.impala import IMPALA
from paceline.algorithms.iql import IQL
from paceline.algorithms.iqn import IQN
from paceline.algorithms.mappo import MAPPO
from paceline.algorithms.marwil import MARWIL
from paceline.algorithms.npg import NPG
from paceline.algorithms.ppo import PPO
from paceline.algorithms.pqn import PQN
from paceline.algorithms.psrl import PSRL
from paceline.algorithms.qmix import QMIX, VDN
from paceline.algorithms.qrdqn import QRDQN
from paceline.algorithms.rainbow import Rainbow
from paceline.algorithms.redq import REDQ
from paceline.algorithms.reinforce import REINFORCE
from paceline.algorithms.sac import SAC
from paceline.algorithms.td3 import TD3
from paceline.algorithms.td3bc import TD3BC
from paceline.algorithms.tqc import TQC
from paceline.algorithms.trpo import TRPO
from paceline.data.preprocess import Preprocess
from paceline.errors import PacelineError, name_of, refuse_unknown
from paceline.files.plain import NotPlainError, decode, encode
from paceline.maths import Exponential, Linear, Piecewise
from paceline.settings import Call, fields_of

_FAMILIES = (
    (PPO, REINFORCE, A2C, NPG, TRPO, IMPALA, APPO),
    (DQN, C51, QRDQN, IQN, FQF, Rainbow, BDQ, PQN, ApeX, PSRL),
    (SAC, DDPG, TD3, DiscreteSAC, REDQ, TQC, CrossQ),
    (MAPPO, QMIX, VDN),
    (BC, MARWIL, CQL, BCQ, CRR, TD3BC, IQL, DQfD, GAIL),
)
ALGORITHMS: dict[str, Any] = {kind.__name__.lower(): kind for family in _FAMILIES for kind in family}


def plain_name(name: Any) -> str:
    """QR-DQN and discrete_sac are qrdqn and discretesac."""
    return re.sub(r"[-_+\s]", "", str(name)).lower()


def algorithm_class(name: str) -> Any:
    refuse_unknown([key := plain_name(name)], ALGORITHMS, "algorithm")
    return ALGORITHMS[key]


def require_algorithm(algorithm: Any) -> None:
    if isinstance(algorithm, type) or not isinstance(algorithm, Algorithm):
        raise PacelineError(f"Pass an algorithm with its settings, such as PPO(), not {algorithm!r:.80}.")
    try:
        hash(algorithm)
    except TypeError as error:
        raise PacelineError(
            f"{name_of(algorithm)} must be hashable ({error}). Make it a frozen dataclass, with tuples for lists."
        ) from None


def algorithm_to_json(algorithm: Any) -> dict[str, Any]:
    settings = {name: _setting_to_json(getattr(algorithm, name)) for name in fields_of(algorithm)}
    return {"name": type(algorithm).__name__, "built_in": type(algorithm) in ALGORITHMS.values(), "settings": settings}


def runs_own_code(algorithm: Any) -> bool:
    described = algorithm_to_json(algorithm)
    return not described["built_in"] or any(map(_is_object, described["settings"].values()))


def default_settings(algorithm: Any) -> dict[str, Any]:
    """What a setting stands at in a stored run that does not name it."""
    fields = fields_of(algorithm).items()
    return {name: _setting_to_json(field.default) for name, field in fields if field.default is not MISSING}


def algorithm_from_json(stored: dict[str, Any], owner: str, given: Collection[str] = ()) -> Algorithm:
    """`given` names the settings that the caller will replace."""
    if not stored["built_in"]:
        raise PacelineError(
            f"{owner} used your own {stored['name']}, and files never import code. "
            "Pass the algorithm again: as algorithm= in Python, or with --algorithm module:name."
        )
    for name, value in stored["settings"].items():
        if _is_object(value) and name not in given:
            raise PacelineError(
                f"{owner} used your own {value['object']}, and files never import code. Pass the algorithm again, or "
                f"only its {name}: as {name}= in Python, or with --{name.replace('_', '-')} module:name."
            )
    return algorithm_class(stored["name"])(**plain_settings(stored))


def plain_settings(stored: dict[str, Any]) -> dict[str, Any]:
    """The stored settings that are not objects of the user's."""
    return decode({name: each for name, each in stored["settings"].items() if not _is_object(each)})


def _is_own_call(value: Any) -> bool:
    """Whether its text would make it again."""
    ours = (
        (type(each).__module__.startswith(("paceline.", "builtins")) for each in (value, *vars(value).values()))
        if isinstance(value, Call)
        else [False]
    )
    return all(ours)


def _is_object(stored: Any) -> bool:
    return isinstance(stored, dict) and "object" in stored


def _setting_to_json(value: Any) -> Any:
    if type(value) in (Linear, Exponential, Piecewise) or _is_own_call(value):
        return str(value)
    if isinstance(value, Preprocess):
        own = [name_of(step) for step in value if callable(step)]
        return {"object": ", ".join(own)} if own else list(map(str, value))
    try:
        return encode(list(value) if isinstance(value, tuple) else value)
    except NotPlainError:
        return {"object": name_of(value)}
