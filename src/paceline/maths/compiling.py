"""`jax.jit`, with the options that suit the size of the work on a CPU."""

from collections.abc import Callable
from typing import Any, Literal

import jax

Size = Literal["tiny", "small", "large"]

# Small work runs on one thread, since waking a second costs more than it saves. It also compiles sooner.
_SMALL = {
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    "xla_backend_optimization_level": 1,
}
# Tiny products are done sooner than a matrix library can set itself up.
_TINY = _SMALL | {
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner,dot-library-rewriter",
    "xla_cpu_multi_thread_eigen": False,
}


def size_of(weights: int, rows: int) -> Size:
    return "tiny" if weights * rows < 200_000 else "small" if weights * rows < 8_000_000 else "large"


def jit(function: Callable[..., Any], size: Size, **options: Any) -> Callable[..., Any]:
    return jax.jit(function, compiler_options={"tiny": _TINY, "small": _SMALL, "large": None}[size], **options)
