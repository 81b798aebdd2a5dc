"""A real Ray head and extra nodes on loopback, set up so that they contact nothing outside this machine."""

import os
import secrets
import socket
import time
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from pytest import MonkeyPatch

# Ray reads these as it is imported.
os.environ |= {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(),
}
# So that a lost node is given up in seconds.
HASTY = {"RAY_health_check_initial_delay_ms": "0", "RAY_health_check_period_ms": "500"}
_EACH_NODE = {"node_ip_address": "127.0.0.1", "object_store_memory": 200_000_000}
_running = []


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "It did not happen in time."
        time.sleep(0.1)


@contextmanager
def head(cpus):
    """Gives its address. While it runs, "auto" means it."""
    with TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home, MonkeyPatch.context() as patch:
        # Without this file a head asks cloud metadata addresses where it is running.
        Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        for name, value in (HASTY | {"HOME": home}).items():
            patch.setenv(name, value)
        import ray.cluster_utils

        options = {"num_cpus": cpus, "include_dashboard": False, "temp_dir": home}
        _running.append(cluster := ray.cluster_utils.Cluster(True, head_node_args=options | _EACH_NODE))
        patch.setenv("RAY_ADDRESS", cluster.address)
        try:
            yield cluster.address
        finally:
            ray.shutdown()
            _running.pop().shutdown()


@contextmanager
def node(**options):
    """With no CPUs, so that only what asks for its resources runs there. Leaving the block kills it."""
    added = _running[-1].add_node(num_cpus=0, **options, **_EACH_NODE)
    try:
        yield added.node_id
    finally:
        _running[-1].remove_node(added, allow_graceful=False)


def fleet(trainer, role):
    return trainer._progress.site._session.fleets[role]


def pid_of(member):
    import ray

    return ray.get(member.actor.__ray_call__.remote(lambda _: os.getpid()))


def living_actors():
    from ray._private import state

    return [actor for actor in state.actors().values() if actor["State"] != "DEAD"]
