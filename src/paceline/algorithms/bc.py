"""Behaviour cloning: the policy under which the logged actions are likeliest."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import jax
from jaxtyping import Array, PRNGKeyArray

from paceline.algorithms.base import Losses, Needs, Update
from paceline.algorithms.offline import OfflineSettings, State, log_likelihood
from paceline.data.layout import Tree
from paceline.data.spaces import Spaces
from paceline.data.trajectory import Trajectory
from paceline.maths import Schedule
from paceline.maths.random import generator
from paceline.networks.packed import Packed
from paceline.settings import setting


class Terms(NamedTuple):
    """What a user's own loss is given, for each row."""

    loss: Array
    distribution: Any
    action: Tree


@dataclass(frozen=True, kw_only=True)
class BC(OfflineSettings):
    """For any actions. The first one to try when the logs are of a good policy."""

    learning_rate: float | Schedule = setting(1e-3, "Adam's step size", at_least=0)
    distribution: Literal["gaussian", "beta", "squashed"] = setting(
        "gaussian", "of continuous actions; SAC's is squashed"
    )

    @property
    def needs(self) -> Needs:
        needs: Any = self.usual_needs
        return replace(needs, logged=True, replayed=replace(needs.replayed, bootstraps=False))

    def init(self, spaces: Spaces, key: PRNGKeyArray) -> State:
        if self.distribution == "squashed":
            self.require_bounded(spaces)
            architecture = self.architecture("squashed", spaces)
        else:
            architecture = self.architecture("stochastic", spaces, distribution=self.distribution)
        return self.first_state(self.first_policy(spaces, architecture, generator(key)), None, None)

    def update(self, state: State, trajectories: Mapping[str, Trajectory], steps: Array, key: PRNGKeyArray) -> Update:
        rows = self.transitions(trajectories["replayed"])

        def loss(network: Packed, _: None) -> tuple[Array, Losses]:
            distribution = network.head(rows.latents(state.policy, network)[0])
            each, figures = self.row_losses(Terms(-log_likelihood(rows, distribution), distribution, rows.action))
            figures = jax.tree.map(rows.mean, figures | {"policy": each})
            return figures["policy"], figures

        return *self.descend(loss, state, steps), None
