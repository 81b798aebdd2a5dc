"""Learners in processes of their own. Each has all of the state, and JAX's collectives sum their gradients."""

import socket
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import ray

from paceline.cluster.fleet import Fleet, Member


class Desk:
    """A learner's own side, with an engine for each policy."""

    def __init__(self) -> None:
        self._engines: dict[int, Any] = {}
        self._logs: dict[int, Any] = {}
        self._structures: dict[int, Any] = {}

    def free_address(self) -> str:
        with socket.create_server((host := ray.util.get_node_ip_address(), 0)) as listener:
            return f"{host}:{listener.getsockname()[1]}"

    def meet(self, address: str, count: int, rank: int) -> None:
        self._rank = rank
        if count > 1:
            alone = {"cluster_detection_method": "deactivate", "coordinator_bind_address": address}
            jax.distributed.initialize(address, count, rank, **alone)  # type: ignore[arg-type]

    def hold(self, key: int, make: Callable[..., Any], learned: Any) -> None:
        self._engines[key] = make(jax.devices())
        leaves, self._structures[key] = jax.tree.flatten(jax.tree.map(np.array, learned))
        self._engines[key].hold(leaves, self._structures[key])

    def keep_logs(self, key: int, logs: Any) -> None:
        self._logs[key] = jax.tree.map(np.array, logs)

    def work(self, key: int, method: str, arguments: tuple) -> Any:
        """The first learner gives the result, and all that has been learned but replay."""
        engine = self._engines[key]
        result = getattr(engine, method)(*arguments, *([self._logs.get(key, [])] if method == "learn" else []))
        learned = jax.tree.unflatten(self._structures[key], engine.leaves)
        return None if self._rank else jax.device_get((result, jax.tree.leaves(learned._replace(replay=None))))

    def replay(self, key: int) -> Any:
        return jax.device_get(jax.tree.unflatten(self._structures[key], self._engines[key].leaves).replay)


class Learners:
    """They wait for each other in every update, so the loss of one ends them all, and they meet again."""

    def __init__(self, fleet: Fleet) -> None:
        self.fleet, self.meeting = fleet, 0
        self._met = False
        fleet.on_loss = self._disband

    def together(self, method: str, *arguments: Any, first_only: bool = False) -> list[Any] | None:
        """Each one's result, or None if any was lost."""
        fleet = self.fleet
        calls = [fleet.send(member, method, *arguments) for member in fleet.members[: 1 if first_only else None]]
        fleet.finish(calls)
        return None if any(call.lost for call in calls) else [call.result() for call in calls]

    def gather(self) -> None:
        fleet = self.fleet
        while not self._met:
            meeting = self.meeting
            if self.together("start", Desk) and (found := self.together("free_address", first_only=True)):
                calls = [fleet.send(each, "meet", found[0], len(fleet.members), each.number) for each in fleet.members]
                fleet.finish(calls)
                self._met = meeting == self.meeting and not any(call.result() for call in calls)

    def _disband(self, lost: Member) -> str:
        self._met, self.meeting = False, self.meeting + 1
        for member in self.fleet.members:
            if member is not lost:
                self.fleet.replace(member)
        return "The update will be made again. Any replay that they held is back at the latest checkpoint."


class RemoteEngine:
    """It has the methods of the engine that `make(devices)` gives, and keeps what is needed to start that again."""

    def __init__(self, learners: Learners, make: Callable[..., Any]) -> None:
        self._learners, self._make = learners, make
        self._logs: list[Any] = []

    def hold(self, leaves: list[Any], structure: Any) -> None:
        self._learned, self._held_at = jax.tree.unflatten(structure, leaves), -1

    @property
    def leaves(self) -> list[Any]:
        held = self._learned.replay and self._held_at == self._learners.meeting
        if held and (replay := self._learners.together("replay", id(self), first_only=True)):
            self._learned = self._learned._replace(replay=replay[0])
        return jax.tree.leaves(self._learned)

    def learn(self, steps: int, updates: int, fresh: Any, lanes: Any, logs: list[Any]) -> Any:
        if list(map(id, logs)) != list(map(id, self._logs)):
            self._logs, self._logs_at = logs, -1
        return self._work("learn", (steps, updates, jax.device_get(fresh), lanes))

    def run(self, *arguments: Any) -> Any:
        return self._work("run", arguments)

    def _work(self, method: str, arguments: tuple) -> Any:
        learners, stored, results = self._learners, ray.put(arguments), None
        while not results:
            learners.gather()
            meeting = learners.meeting
            if self._held_at != meeting and learners.together("hold", id(self), self._make, ray.put(self._learned)):
                self._held_at, self._logs_at = meeting, -1
            unsent = self._logs and self._logs_at != meeting == learners.meeting
            if unsent and learners.together("keep_logs", id(self), ray.put(jax.device_get(self._logs))):
                self._logs_at = meeting
            results = meeting == learners.meeting and learners.together("work", id(self), method, stored)
        for member in learners.fleet.members:
            member.failures = 0
        (result, leaves), replay = results[0], self._learned.replay
        self._learned = jax.tree.unflatten(jax.tree.structure(self._learned._replace(replay=None)), leaves)
        self._learned = self._learned._replace(replay=replay)
        return jax.device_put(result[0]), *result[1:]
