"""`jax.jit`, with the options that suit small networks on a CPU."""

from collections.abc import Callable
from typing import Any

import jax

# Below this many multiply-adds in a forward pass, waking a second thread costs more than it saves.
_SMALL = 8_000_000
_ONE_THREAD = {
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
}


def is_small(weights: int, rows: int) -> bool:
    return weights * rows < _SMALL


def jit(function: Callable[..., Any], *, small: bool, **options: Any) -> Callable[..., Any]:
    return jax.jit(function, compiler_options=_ONE_THREAD if small else None, **options)
