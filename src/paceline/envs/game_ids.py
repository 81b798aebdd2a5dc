"""Games by id: those in PettingZoo's registry, and OpenSpiel's."""

import importlib
import re
import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium

from paceline.errors import PacelineError, how_to_install, suggest

_OPEN_SPIEL, _FAMILIES = "openspiel/", r"(classic|mpe|sisl|butterfly|atari)/"


def game_maker(name: str) -> Callable[..., Any] | None:
    """What makes the game, if `name` is that of one. Where it has both forms, it is the parallel one."""
    if name in gymnasium.registry:
        return None
    if name.startswith(_OPEN_SPIEL):
        return partial(_open_spiel, name)
    if not ((usual := re.match(_FAMILIES, name)) or "pettingzoo" in sys.modules):
        return None
    if name.startswith("mpe/"):
        _imported("mpe2", name)
    from pettingzoo import aec_registry, parallel_registry, spec
    from pettingzoo.env_registry.exceptions import PettingZooRegistryError

    for form in ("parallel", "aec"):
        try:
            return partial(_petting_zoo, form, spec(form, name))
        except (PettingZooRegistryError, ValueError):
            continue
    if usual:
        raise PacelineError(f"PettingZoo has no game {name!r}. {suggest(name, aec_registry | parallel_registry)}")
    return None


def _petting_zoo(form: Any, spec: Any, /, **kwargs: Any) -> Any:
    from pettingzoo import make
    from pettingzoo.env_registry.exceptions import FailedToImport

    try:
        return make(form, spec, **kwargs)
    except FailedToImport as error:
        fix = (
            how_to_install("games")
            if spec.namespace == "classic"
            else f'Run pip install "pettingzoo[{spec.namespace}]".'
        )
        raise PacelineError(f"{spec.id} needs a package that is not installed ({error.__cause__}). {fix}") from error


def _open_spiel(name: str, /, **parameters: Any) -> Any:
    spiel, game = _imported("pyspiel", name), name.removeprefix(_OPEN_SPIEL)
    if game not in (known := spiel.registered_names()):
        raise PacelineError(f"OpenSpiel has no game {game!r}. {suggest(game, known)}")
    make = _imported("shimmy.openspiel_compatibility", name).OpenSpielCompatibilityV0
    try:
        return make(game_name=game, config=parameters or None)
    except (spiel.SpielError, NotImplementedError) as error:
        raise PacelineError(f"Cannot make {name}: {error}") from error


def _imported(module: str, name: str) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):  # Shimmy also imports every simulator that it knows.
            return importlib.import_module(module)
    except ImportError as error:
        raise PacelineError(f"{name} needs a package that is not installed. {how_to_install('games')}") from error
