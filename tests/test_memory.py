from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from pytest import approx
from toys import LINE, SMALL, UNIT, Counter, Keep, Recall, Sampled, counters, lane, learned, play

from paceline import (
    DQN,
    PPO,
    SAC,
    Collector,
    FrameStack,
    Learner,
    Linear,
    PacelineError,
    Senses,
    Spaces,
    Trainer,
    evaluate,
)
from paceline.algorithms.transitions import transitions
from paceline.maths.random import as_key
from paceline.networks.memory import GRU, LSTM, Attention

KEY = as_key(np.array([3, 4], np.uint32))
every_kind = pytest.mark.parametrize("memory", ["gru", "lstm", "attention"])


@every_kind
def test_e5_learning_has_the_outputs_that_acting_had_and_a_fresh_agent_has(memory):
    """The loss sees the log-probabilities of its minibatches, which with no steps taken must all be acting's."""
    keep, sizes = Keep(), {"hidden": (8,), "memory_size": 8, "window": 3, "sequence": 3, "minibatch": 6}

    def loss(terms):
        return terms.loss, {"off": jnp.abs(terms.ratio - 1), "log_prob": terms.log_prob}

    ppo = PPO(memory=memory, rollout=4, learning_rate=0, normalize_observations=False, loss=loss, **sizes)
    ppo = replace(ppo, previous_action=True, previous_reward=True, initial_std=0.01, epochs=2)
    make = counters(3, 5)
    trainer = Trainer(ppo, lambda: (env := make(), setattr(env, "action_space", UNIT))[0], envs=2, callbacks=keep)
    trainer.train(64)
    assert max(report.losses["off"] for report in keep.reports) < 1e-5
    for episode in keep.ended:
        alone = trainer.agent.log_prob(episode.observations[:-1], episode.actions, rewards=episode.rewards)
        assert episode.log_probs == approx(alone, abs=1e-4)

    whole = Trainer(replace(ppo, minibatch=64), Counter, env_kwargs={"action_space": UNIT}, callbacks=(keep := Keep()))
    whole.train(128)
    for report, batch in zip(keep.reports, keep.batches, strict=True):
        assert report.losses["log_prob"] == approx(batch["log_prob"].mean(), abs=1e-4)


@every_kind
@pytest.mark.parametrize("burn_in", [0, 2])
def test_e4_e5_replayed_sequences_give_the_values_that_acting_had(memory, burn_in, float32_products):
    """Rewards number the rows, so each drawn one can be found in its episode."""

    class Numbered(Sampled):
        rows = 0

        def step(self, action):
            observation, _, *rest = super().step(action)
            Numbered.rows += 1
            return observation, Numbered.rows, *rest

    sizes = {"memory_size": 8, "window": 4, "sequence": 3, "n_step": 2, "capacity": 40, "burn_in": burn_in}
    dqn = replace(SMALL["dqn"], memory=memory, learning_rate=0, previous_action=True, preprocess=FrameStack(2), **sizes)
    keep = Keep()
    trainer = Trainer(dqn, lambda: Numbered(UNIT, Discrete(3)), envs=2, callbacks=keep, batch_mode="complete_episodes")
    trainer.train(200)
    policy, acted = trainer.agent.policy, {}

    @jax.jit
    def act(seen, carry):
        distribution, carry = policy.network(policy.features(seen), carry)
        return distribution.values[0], carry

    @jax.jit
    def replay(key):
        drawn = learned(trainer).replay.sample(key, 200, 4)[0]
        rows = transitions(drawn, 1.0, starts=3)
        values = [policy.network.head(each).values for each in rows.latents(policy, policy.network)]
        return drawn, rows.valid, rows.last, *values

    for episode in keep.ended:
        carry, values = policy.initial_carry(1), []
        for t in range(len(episode) + 1):
            stack = episode.observations[[max(t - 1, 0), t]][None]
            previous = np.eye(3, dtype="f")[episode.actions[t - 1 : t]] if t else np.zeros((1, 3), "f")
            value, carry = act({"observation": stack, "previous": previous}, carry)
            values.append(np.asarray(value))
        acted |= {number: values[t : t + 2] for t, number in enumerate(episode.rewards)}

    drawn, valid, last, now, later = jax.device_get(replay(KEY))
    numbers, lanes = np.asarray(drawn.reward), np.tile(np.arange(200), 3)
    assert (
        drawn.first[1:].any() and not valid.all() and (learned(trainer).replay.carry is None) == (memory == "attention")
    )
    for row in np.flatnonzero(valid):
        assert now[row] == approx(acted[numbers.ravel()[row]][0], abs=1e-5)
        assert later[row] == approx(acted[numbers[last[row], lanes[row]]][1], abs=1e-5)


def test_each_row_of_a_sequence_has_its_own_n_step_target():
    rows = transitions(lane([1, 2, 4, 8, 100], first=[0, 3], truncated=[2], terminated=[3]), 0.5, starts=4)
    assert (rows.reward + 16 * rows.discount).tolist() == [1 + 1 + 4, 2 + 2 + 4, 4 + 8, 8]
    assert rows.views[1].ravel().tolist() == [2, 3, 3, 4]
    assert rows.by_draw(jnp.array([1.0, -5, 1, 1])) == approx(0.9 * 5 + 0.1 * 2)


def test_the_cores_follow_their_equations():
    rng = np.random.default_rng(0)
    x, h, c = rng.normal(size=(3, 1, 4)).astype("f")

    def sigmoid(z):
        return 1 / (1 + np.exp(-z))

    gru, lstm, attention = GRU(4, rng), LSTM(4, rng), Attention(4, rng, window=2)
    (r, z, n), (hr, hz, hn) = np.split(gru.project(x), 3, 1), np.split(gru.recurrent(h), 3, 1)
    new = np.tanh(n + sigmoid(r + hr) * hn)
    assert np.array(gru(gru.project(x), h)[0]) == approx(new + sigmoid(z + hz) * (h - new), abs=1e-6)
    i, f, o, g = np.split(lstm.project(x) + lstm.recurrent(h), 4, 1)
    assert np.array(lstm(lstm.project(x), (h, c))[0]) == approx(
        sigmoid(o) * np.tanh(sigmoid(f) * c + sigmoid(i) * np.tanh(g)), abs=1e-6
    )

    carry = jax.tree.map(lambda leaf: leaf[None], attention.initial_carry())
    for each in (c, h, x):  # With a window of 2, the first of these is forgotten.
        output, carry = attention(attention.project(each), carry)
    keys, values = np.split(attention.project(np.r_[h, x])[:, 4:] + attention.places, 2, 1)
    weights = np.exp(attention.project(x)[:, :4] * keys)  # Four heads, each one number wide.
    assert np.array(output[0]) == approx(
        np.tanh(attention.output((weights * values).sum(0) / weights.sum(0))), abs=1e-5
    )


@pytest.mark.parametrize("memory", [None, "gru", "lstm", "attention"])
@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_a_cue_is_recalled_with_memory_and_not_without(name, memory):
    shared = {"memory": memory, "memory_size": 32, "hidden": (32,), "sequence": 8, "window": 8, "learning_rate": 2e-3}
    dqn = DQN(batch=16, warmup=200, epsilon=Linear(1, 0.1, 1000), target_sync_updates=50, **shared)
    trainer = Trainer({"ppo": PPO(rollout=32, epochs=4, **shared), "dqn": dqn}[name], Recall, envs=8, loggers=[])
    trainer.train({"ppo": 10_000, "dqn": 4_000}[name])
    score = evaluate(trainer.agent, Recall, 200, envs=8).return_mean
    assert score == 1 if memory else score < 0.62
    assert not memory or [play(trainer.agent, Recall(), seed)[1] for seed in range(10)] == [1] * 10


def test_sac_recalls_a_cue():
    class Signed(Recall):
        action_space = UNIT

        def step(self, action):
            return super().step(int(action[0] > 0))

    sizes = {"memory_size": 16, "hidden": (32,), "sequence": 8, "batch": 16, "updates_per_step": 0.5}
    trainer = Trainer(SAC(memory="gru", warmup=200, learning_rate=3e-3, temperature=0.05, **sizes), Signed, envs=4)
    trainer.train(3_000)
    assert evaluate(trainer.agent, Signed, 50).return_mean == 1


def test_the_previous_action_and_reward_are_shown_and_clear_at_a_start():
    actions = Dict(a=MultiDiscrete([2, 3], start=[4, 4]), b=Box(0, 10, (1,)))
    view = Spaces(LINE, actions, Senses(previous_action=True, previous_reward=True)).view
    first = view.first(np.zeros((1, 1), "f"), None)
    second = view.following(
        first, np.ones((1, 1), "f"), None, {"a": np.array([[1, 0]]), "b": np.array([[3.0]])}, np.array([1 - np.e])
    )
    assert first["previous"].tolist() == [[0] * 7] and second["previous"][0] == approx([0, 1, 1, 0, 0, 1, -1])

    agent = Trainer(PPO(previous_reward=True), Counter).agent
    agent.act([0])
    with pytest.raises(PacelineError, match="Pass reward="):
        agent.act([1])


def test_a_learner_with_memory_equals_a_trainer():
    ppo = replace(SMALL["ppo"], memory="gru", memory_size=8, previous_reward=True, preprocess="frame_stack(2)")
    trainer, env, learner = Trainer(ppo, Counter, envs=1), Counter(), Learner(ppo, LINE, Discrete(2))
    observation, _ = env.reset()
    for _ in range(48):
        observation, *result, _ = env.step(learner.act(observation))
        report = learner.observe(result[0], observation, *result[1:])
        observation = env.reset()[0] if result[1] else observation
    assert report.losses == trainer.train(48).losses


def test_a_subclass_of_agent_is_given_what_its_policy_needs():
    agent = Trainer(PPO(previous_reward=True, memory="gru"), Counter).agent

    class Logged(type(agent)):
        pass

    batch = Collector(Counter, Logged(agent.policy), envs=2, explore=True).collect(steps=60).batch
    assert (batch["action"] == Collector(Counter, agent, envs=2, explore=True).collect(steps=60).batch["action"]).all()
    with pytest.raises(PacelineError, match="has the observation space"):
        Collector("CartPole-v1", Logged(agent.policy))
