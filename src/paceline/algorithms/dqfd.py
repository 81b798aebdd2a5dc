"""Deep Q-learning from demonstrations (Hester et al., 2018)."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from paceline.algorithms.base import Needs, Update
from paceline.algorithms.dqn import MeanValues
from paceline.algorithms.q_learning import Lesson, Loss, State
from paceline.algorithms.transitions import Transitions, transitions
from paceline.data.trajectory import Trajectory
from paceline.errors import PacelineError
from paceline.maths import Schedule
from paceline.networks.values import index_of
from paceline.settings import setting


@dataclass(frozen=True, kw_only=True)
class DQfD(MeanValues):
    """Off-policy, for whole-number actions. It starts from an expert's episodes in `data`, and can go on to beat them.

    Unlike the paper, demonstrations have a fixed share of each batch, and are drawn evenly.
    """

    epsilon: float | Schedule = MeanValues.default("epsilon", 0.01)
    warmup: int = MeanValues.default("warmup", 0)
    n_step: int = MeanValues.default("n_step", 10)
    prioritized: bool = MeanValues.default("prioritized", True)
    demonstrations: float = setting(0.25, "their share of each batch", above=0, below=1)
    pretraining: int = setting(1_000, "updates on them alone, at the start", at_least=0)
    margin: float = setting(0.8, "by which the expert's action should be worth more than any other", at_least=0)
    margin_weight: float = setting(1.0, "weight of that loss", at_least=0)
    weight_decay: float = setting(1e-5, "weight of the sum of the squared weights", at_least=0)

    @property
    def needs(self) -> Needs:
        usual: Any = self.usual_needs
        if not 0 < (shown := round(self.batch * self.demonstrations)) < self.batch:
            raise PacelineError(f"A batch of {self.batch} is too small for {self.demonstrations} of it. Raise batch.")
        own = replace(usual.replayed, batch=self.batch - shown, pretraining=self.pretraining)
        return replace(usual, replayed=own, demonstrations=replace(usual.replayed, batch=shown))

    def update(self, state: State, trajectories: Mapping[str, Trajectory], steps: Array, key: PRNGKeyArray) -> Update:
        own, shown = trajectories["replayed"], trajectories["demonstrations"]
        counts = own.valid.shape[1], shown.valid.shape[1]
        drawn = jax.tree.map(lambda *both: jnp.concatenate(both, axis=1), own._replace(weight=None), shown)
        weights = jnp.ones(counts[0]) if own.weight is None else own.weight
        pretraining = state.optimizer.updates < self.pretraining
        drawn = drawn._replace(weight=jnp.concatenate([weights * ~pretraining, jnp.ones(counts[1])]))
        far = self.transitions(drawn)
        near = transitions(drawn, self.gamma, far.starts, steps=1)
        is_shown = np.tile(np.repeat([False, True], counts), far.starts)

        def loss(lesson: Callable[[Transitions], Lesson]) -> Loss:
            one_step, (figures, errors) = self.td(first := lesson(near), key)
            values, network = first.now.values, first.now.network
            others = index_of(state.policy.spaces.actions, near.action)[:, None] != np.arange(values.values.shape[1])
            gaps = (values.values + self.margin * others).max(1) - values.value_of(near.action)  # The paper's J_E.
            margin = near.mean(jnp.where(is_shown, near.real(gaps), 0))
            squares = sum((leaf**2).sum() for leaf in jax.tree.leaves(network.named()))
            total = one_step + self.td(lesson(far), key)[0] + self.margin_weight * margin + self.weight_decay * squares
            return total, (figures | {"margin": margin}, errors[: counts[0]])

        return self.stepped(state, loss, steps, key)
