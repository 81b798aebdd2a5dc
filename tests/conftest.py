import os

import pytest

os.environ |= {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    "SDL_VIDEODRIVER": "dummy",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # Several processes share any GPU.
    "XLA_FLAGS": os.environ.get("XLA_FLAGS", "") + " --xla_gpu_deterministic_ops=true",
}
for name in ("MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME", "WANDB_PROJECT"):
    os.environ.pop(name, None)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def float32_products():
    """For tests that call networks outside the library's compiled functions, which a GPU would round."""
    import jax

    with jax.default_matmul_precision("float32" if jax.default_backend() != "cpu" else None):
        yield
