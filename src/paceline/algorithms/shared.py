"""The settings that every algorithm has: what its policy sees, the torso of its network, and the user's own parts."""

from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array

from paceline.algorithms.base import Needs
from paceline.algorithms.curiosity import Curiosity
from paceline.algorithms.optimizer import Adam, Optax
from paceline.data.preprocess import Preprocess
from paceline.data.spaces import Spaces
from paceline.data.view import Senses
from paceline.errors import PacelineError
from paceline.networks.heads import Architecture, usual_encoder
from paceline.networks.memory import Memory
from paceline.settings import Code, Settings, setting


@dataclass(frozen=True, kw_only=True)
class SharedSettings(Settings):
    """An algorithm adds `hidden`, `activation` and `learning_rate`, with its own defaults."""

    ADAM_DECAY = 0.9

    preprocess: Preprocess = setting(Preprocess(), "such as 'grey resize(84, 84) frame_stack(4)', or atari")
    masks: bool = setting(True, "obey the action_mask of the observation or of info")
    encoder: Literal["auto", "nature", "impala", "flat"] = setting("auto", "for images; auto is nature from 36×36 up")
    memory: Memory | None = setting(None, "gru, lstm or attention")
    memory_size: int = setting(64, "width of the memory", at_least=1, at_most=8_192)
    sequence: int = setting(16, "with memory, the steps that a gradient goes back through", at_least=1, at_most=10_000)
    window: int = setting(16, "steps that attention sees", at_least=2, at_most=4_096)
    previous_action: bool = setting(False, "show the policy its last action")
    previous_reward: bool = setting(False, "show the policy its last reward")
    agent_id: bool = setting(False, "in a game, show the policy which agent it plays")
    curiosity: Curiosity | None = setting(None, "a bonus for novelty: icm or rnd, or such as 'RND(weight=0.5)'")
    network: Code | None = setting(None, "your own function (space, key) that makes an Equinox encoder")
    optimizer: Code | None = setting(None, "a function from a learning rate to an Optax optimiser; none is Adam")
    loss: Code | None = setting(None, "your own function from the loss's terms to each row's loss")

    @property
    def senses(self) -> Senses:
        extras = self.previous_action, self.previous_reward
        return Senses(self.preprocess, "auto" if self.masks else None, *extras, agents="auto" if self.agent_id else ())

    def plain_needs(self, rollout: int) -> Needs:
        return Needs(rollout, senses=self.senses, rewards=(self.curiosity,) if self.curiosity else ())

    def architecture(self: Any, head: Any, spaces: Spaces, **others: Any) -> Architecture:
        encoder = usual_encoder(spaces) if self.encoder == "auto" else self.encoder
        exploration: Any = getattr(self, "exploration", None)
        others |= exploration.architecture if exploration else {}
        memory = {"memory": self.memory, "memory_size": self.memory_size} if self.memory else {}
        memory |= {"window": self.window} if self.memory == "attention" else {}
        return Architecture(head, self.hidden, self.activation, encoder, network=self.network, **memory, **others)

    def descent(self: Any, max_grad_norm: float | None = None, epsilon: float = 1e-8) -> Adam | Optax:
        if self.optimizer is None:
            return Adam(self.learning_rate, max_grad_norm, epsilon, self.ADAM_DECAY)
        return Optax(self.optimizer, self.learning_rate, max_grad_norm)

    def row_losses(self: Any, terms: Any) -> tuple[Array, dict[str, Array]]:
        """Each row's loss, which is `terms.loss` unless the user has their own, and any figures that theirs adds."""
        result = terms.loss if self.loss is None else self.loss(terms)
        losses, figures = result if isinstance(result, tuple) else (result, {})
        if jnp.shape(losses) != terms.loss.shape:  # A mean of the user's would count padding, and lose weights.
            raise PacelineError(
                f"Your loss must give one number a row, {terms.loss.shape}, not {jnp.shape(losses)}. "
                "Leave out any mean."
            )
        return jax.tree.map(lambda each: jnp.broadcast_to(each, terms.loss.shape), (losses, figures))
