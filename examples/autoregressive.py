"""An action of two choices, where the second depends on the first.

Each step pays 1 if the two match. The entropy bonus wants them random as well, and only a policy whose second choice
sees its first can have both.
"""

from typing import NamedTuple

import equinox as eqx
import gymnasium
import jax
import jax.numpy as jnp

from paceline import PPO, Collector, Trainer
from paceline.maths import Categorical


class Matching(gymnasium.Env):
    observation_space = gymnasium.spaces.Discrete(1)
    action_space = gymnasium.spaces.Tuple([gymnasium.spaces.Discrete(3)] * 2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, float(action[0] == action[1]), True, False, {}


class Chained(NamedTuple):
    first: Categorical
    second_logits: jax.Array  # [batch, first choice, second choice]

    @property
    def noise_size(self):
        return 2 * self.first.noise_size

    def second(self, choice):
        return Categorical(self.second_logits[jnp.arange(len(choice)), choice])

    def sample(self, noise):
        first_noise, second_noise = jnp.split(noise, 2, axis=1)
        choice = self.first.sample(first_noise)
        return choice, self.second(choice).sample(second_noise)

    def mode(self):
        return self.first.mode(), self.second(self.first.mode()).mode()

    def log_prob(self, action):
        return self.first.log_prob(action[0]) + self.second(action[0]).log_prob(action[1])

    log_prob_taken = log_prob

    def entropy(self):
        given_each = jax.vmap(lambda logits: Categorical(logits).entropy(), 1, 1)(self.second_logits)
        return self.first.entropy() + (jax.nn.softmax(self.first.logits) * given_each).sum(1)


class ChainedHead(eqx.Module):
    layer: eqx.nn.Linear
    choices: int = eqx.field(static=True)

    def __init__(self, space, width, key):
        self.choices = int(space[0].n)
        self.layer = eqx.nn.Linear(width, self.choices * (1 + self.choices), key=key)

    def __call__(self, features):
        logits = jax.vmap(self.layer)(features).reshape(len(features), -1, self.choices)
        return Chained(Categorical(logits[:, 0]), logits[:, 1:])


def main():
    raw = {"normalize_advantages": False, "normalize_rewards": False}
    ppo = PPO(distribution=ChainedHead, entropy_weight=0.05, learning_rate=1e-3, epochs=2, minibatch=256, **raw)
    trainer = Trainer(ppo, Matching, loggers=[])
    trainer.train(30_000)
    result = Collector(Matching, trainer.agent, explore=True).collect(episodes=300)
    firsts = [int((result.batch["action"]["0"] == choice).sum()) for choice in range(3)]
    print(f"matched {result.stats.return_mean:.2f} of the time, with first choices {firsts}")
    return trainer.agent, result.stats.return_mean, firsts


if __name__ == "__main__":
    main()
