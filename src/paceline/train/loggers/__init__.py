"""Loggers read finished reports, and cannot change them."""

from collections.abc import Iterable
from typing import Any

from paceline.errors import PacelineError, refuse_unknown
from paceline.train.loggers.base import Logger, Run
from paceline.train.loggers.services import MLflowLogger, TensorBoardLogger, WandbLogger
from paceline.train.loggers.tables import CsvLogger, JsonLinesLogger
from paceline.train.loggers.terminal import TerminalLogger

__all__ = ["JsonLinesLogger", "Logger", "Run", "list_loggers", "make_loggers"]

LOGGERS: dict[str, type[Logger]] = {
    "terminal": TerminalLogger,
    "jsonl": JsonLinesLogger,
    "csv": CsvLogger,
    "tensorboard": TensorBoardLogger,
    "wandb": WandbLogger,
    "mlflow": MLflowLogger,
}


def list_loggers(loggers: Any) -> list[str | Logger]:
    """A trainer's `loggers` argument as a checked list."""
    if loggers is None:
        return ["terminal"]
    listed = list(loggers) if isinstance(loggers, Iterable) and not isinstance(loggers, str) else [loggers]
    for logger in listed:
        if not isinstance(logger, str | Logger):
            raise PacelineError(f"A logger must be one of {', '.join(LOGGERS)}, or a paceline.Logger; got {logger!r}.")
    names = list(dict.fromkeys(logger.lower() for logger in listed if isinstance(logger, str)))
    refuse_unknown(names, LOGGERS, "logger")
    return [*names, *(logger for logger in listed if isinstance(logger, Logger))]


def make_loggers(loggers: list[str | Logger], *, has_folder: bool) -> list[Logger]:
    """All but JSONL, which every run with a folder has."""
    for name in loggers:
        if isinstance(name, str) and name != "terminal" and not has_folder:
            raise PacelineError(f"The logger {name!r} keeps its files in the run's folder. Set out.")
    return [LOGGERS[each]() if isinstance(each, str) else each for each in loggers if each != "jsonl"]
