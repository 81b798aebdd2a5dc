"""Policy files."""

from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from paceline.data.spaces import Spaces
from paceline.envs.source import name_of
from paceline.errors import PacelineError
from paceline.files.archive import read_archive, write_archive
from paceline.maths import Moments
from paceline.networks.heads import Architecture
from paceline.networks.packed import Packed
from paceline.policy.policy import Policy

NetworkMaker = Callable[[Spaces], Any]


def describe(policy: Policy) -> dict[str, Any]:
    module = policy.network.module
    architecture = getattr(module, "architecture", None)
    network = asdict(architecture) if isinstance(architecture, Architecture) else {"custom": name_of(module)}
    return {"spaces": policy.spaces.to_json(), "network": network}


def write_policy(path: Path, policy: Policy, about: dict[str, Any]) -> None:
    weights = policy.weights()
    if broken := [name for name, array in weights.items() if not np.isfinite(array).all()]:
        raise PacelineError(f"{broken[0]} is not finite, so {path} was not written. Try a lower learning_rate.")
    write_archive(path, "policy", describe(policy) | {"about": about}, weights)


def read_policy(path: Path, network: NetworkMaker | None) -> tuple[Policy, dict[str, Any]]:
    if path.is_dir():
        raise PacelineError(f"{path} is a folder. A run's policies are the files {path / 'best'} and {path / 'last'}.")
    header, arrays = read_archive(path, "policy")
    spaces = Spaces.from_json(header["spaces"])
    if network is not None:
        module = network(spaces)
    elif "custom" in header["network"]:
        raise PacelineError(
            f"{path} uses your own network, {header['network']['custom']}, and files never import code. "
            "Pass load(path, network=function), where the function makes it from the spaces."
        )
    else:
        module = Architecture(**header["network"]).build(spaces, np.random.default_rng(0))
    blank = Policy.of(spaces, module, normalize="normalizer.mean" in arrays, epsilon=arrays.get("epsilon"))
    stored, wanted = ({name: array.shape for name, array in each.items()} for each in (arrays, blank.weights()))
    if different := [name for name in stored | wanted if stored.get(name) != wanted.get(name)]:
        name = different[0]
        raise PacelineError(
            f"{path} does not fit the network: {name} is {stored.get(name, 'absent')} in the file and "
            f"{wanted.get(name, 'absent')} in the network. Pass the network that it was trained with."
        )
    weights = {name.removeprefix("network."): array for name, array in arrays.items()}
    normalizer = blank.normalizer and Moments(*(arrays[f"normalizer.{name}"] for name in Moments._fields))
    policy = replace(blank, network=Packed.from_named(blank.network.packing, weights), normalizer=normalizer)
    return jax.device_put(policy), header["about"]
