"""Two CartPoles as one game, written in RLlib's dict convention, with a PPO policy for each."""

import gymnasium

from paceline import PPO, Evaluation, Trainer


class TwoCartPoles:
    """An agent leaves when its pole falls, and the other plays on."""

    def __init__(self):
        self.possible_agents = ["left", "right"]
        self.poles = {agent: gymnasium.make("CartPole-v1") for agent in self.possible_agents}
        self.observation_spaces = {agent: pole.observation_space for agent, pole in self.poles.items()}
        self.action_spaces = {agent: pole.action_space for agent, pole in self.poles.items()}

    def reset(self, *, seed=None, options=None):
        return {agent: pole.reset(seed=seed + n)[0] for n, (agent, pole) in enumerate(self.poles.items())}, {}

    def step(self, actions):
        observations, rewards, terminated, truncated = {}, {}, {}, {}
        for agent, action in actions.items():
            observations[agent], rewards[agent], terminated[agent], truncated[agent], _ = self.poles[agent].step(action)
        over = all(terminated[agent] or truncated[agent] for agent in actions)
        truncated["__all__"] = over and any(truncated.values())
        terminated["__all__"] = over and not truncated["__all__"]
        return observations, rewards, terminated, truncated, {}


def train(seed=0, **options):
    policies, evaluation = {"left": PPO(), "right": PPO()}, Evaluation(every=10_000, episodes=20)
    with Trainer(policies, TwoCartPoles, seed=seed, evaluation=evaluation, **options) as trainer:
        return trainer.train(400_000, stop_at=900)


if __name__ == "__main__":
    report = train()
    print(f"After {report.steps:,} steps, the two together return {report.evaluation.return_mean:.0f}.")
