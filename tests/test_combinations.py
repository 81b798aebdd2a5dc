"""Features drawn at random must work together: train, save, load and resume. COMBINATIONS sets how many are drawn."""

import os
import random
from dataclasses import replace

import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from toys import SMALL, Keep, Masked, Sampled, choice_counts, metrics, same_weights

from paceline import Collector, Evaluation, Trainer, load

IMAGES = [Box(0, 255, (36, 38, 3), np.uint8), Box(0, 255, (1, 36, 36), np.uint8)]
CHOICES = [Discrete(3, start=-1), MultiDiscrete([2, 3], start=[5, -1]), MultiBinary(2), Box(1, 2, (1,), np.int16)]
INTERVALS = [Box(-2, 5, (2,)), Box(0, 1, (), np.float64), Box(-1, 1, (2, 2))]


def draw_space(draw, leaves, depth=2):
    if not depth or draw.random() < 0.4:
        return draw.choice(leaves)
    parts = [draw_space(draw, leaves, depth - 1) for _ in range(draw.randint(1, 2))]
    return Tuple(parts) if draw.random() < 0.5 else Dict(dict(zip("za", parts, strict=False)))


def draw_run(number):
    """The algorithm and the memory go round in turn, so that any twelve draws have every pair."""
    draw, name = random.Random(number), list(SMALL)[number % 3]
    mask = None if name == "sac" else draw.choice([None, "info", "observation"])
    choices = CHOICES[:3] if mask else CHOICES
    observations = draw_space(draw, CHOICES + INTERVALS + IMAGES[number % 2 :][:1])
    actions = draw_space(draw, {"ppo": choices + INTERVALS, "dqn": choices, "sac": INTERVALS}[name])
    settings = {
        "memory": [None, "gru", "lstm", "attention"][number % 4],
        "previous_action": draw.random() < 0.5,
        "previous_reward": draw.random() < 0.5,
        "preprocess": draw.choice(["", "frame_stack(2)", "normalize", "action_repeat(2) frame_stack(3) clip_rewards"]),
        **({"distribution": draw.choice(["gaussian", "beta"])} if name == "ppo" else {"burn_in": draw.randint(0, 2)}),
    }
    algorithm = replace(SMALL[name], memory_size=8, sequence=3, window=3, **settings)

    def make():
        return (
            Masked(observations, actions, mask) if mask and choice_counts(actions) else Sampled(observations, actions)
        )

    return algorithm, make, draw.choice(["truncate_episodes", "complete_episodes"]), draw.choices(range(3), k=2)


@pytest.mark.parametrize("number", range(int(os.environ.get("COMBINATIONS", 8))))
def test_a_combination_trains_saves_loads_and_resumes(number, caplog):
    algorithm, make, batch_mode, workers = draw_run(number)
    options = {"envs": 2, "batch_mode": batch_mode, "evaluation": Evaluation(every=64, episodes=2), "loggers": []}
    with Trainer(algorithm, make, out="whole", **options) as whole:
        start = whole.agent
        report = whole.train(128)
    assert report.updates and np.isfinite(list(report.losses.values())).all() and not same_weights(start, whole.agent)
    with Trainer(algorithm, make, out="split", workers=workers[0], **options) as first:
        first.train(64)
    with Trainer.resume("split", make, workers=workers[1], callbacks=Keep()) as resumed:
        resumed.train(128)
    agent = load("split/last")
    assert same_weights(whole.agent, agent) and metrics("whole") == metrics("split") and not caplog.messages

    for episode in Collector(make, whole.agent, envs=2).collect(episodes=3).episodes:
        agent.reset_episode()
        for t, (observation, info) in enumerate(zip(episode.observations[:-1], episode.infos, strict=False)):
            action = agent.act(observation, action_mask=info.get("action_mask"), reward=episode.rewards[t - 1])
            expected = agent.policy.spaces.actions.unpack(episode.actions[t])
            assert agent.action_space.contains(action)
            assert all(jax.tree.leaves(jax.tree.map(lambda a, b: np.allclose(a, b, atol=1e-5), action, expected)))
