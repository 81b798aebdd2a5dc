"""Learning from logs, alone and mixed with fresh steps, and starting from a saved policy."""

import json
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from logs import DATA, needs_data, outline, small_blocks
from toys import LINE, SMALL, UNIT, Counter, Masked, Recall, Sampled, metrics, same_weights

from paceline import (
    BC,
    BCQ,
    CQL,
    CRR,
    DQN,
    IQL,
    MARWIL,
    PPO,
    SAC,
    TD3BC,
    Collector,
    Dataset,
    Episode,
    Evaluation,
    PacelineError,
    Spaces,
    Trainer,
    Trajectory,
    evaluate,
    load,
    read,
    record,
)
from paceline.cli import main
from paceline.networks.packed import Packed

TINY, QUIET, KEY = {"hidden": (16,), "batch": 32, "rollout": 50}, {"loggers": []}, jax.random.key(0)
PLAIN_DQN = replace(SMALL["dqn"], prioritized=False)


def delayed(continuous, count=300):
    """The first action is paid at the second step: the more the better, with a small cost at once."""
    rng = np.random.default_rng(0)
    for _ in range(count):
        actions = rng.uniform(-1, 1, (2, 1)).astype(np.float32) if continuous else rng.integers(2, size=2)
        first = actions[0].item()
        yield Episode(np.float32([[0, 0], [1, first], [2, 0]]), actions, [-first, 4 * first], terminated=True)


def drawn(trainer, rows=400):
    (window,) = trainer._progress.learning._windows
    return jax.tree.map(lambda x: np.asarray(x[0]), window.at(trainer.steps).replay.sample(KEY, rows, 1)[0])


@pytest.mark.parametrize(
    ("kind", "continuous"),
    [(kind, each) for kind in (MARWIL, IQL, CRR, CQL, BCQ) for each in (False, True)] + [(TD3BC, True)],
)
def test_each_algorithm_improves_on_random_logs_and_resumes_exactly(kind, continuous):
    own = {CQL: {"alpha": 0.3, "samples": 3}, BCQ: {"nudge": 0.5, "candidates": 4}}.get(kind, {})
    algorithm = kind(**TINY, **own, learning_rate=0.01, **({} if kind is MARWIL else {"tau": 0.1}))
    Dataset(delayed(continuous)).write("logs.parquet")
    whole = Trainer(algorithm, data="logs.parquet", **QUIET)
    assert whole.train(400).updates == 400 and whole.agent.act([0, 0]) > 0.4
    Trainer(algorithm, data="logs.parquet", out="run", **QUIET).train(150)
    Trainer.resume("run").train(400)
    assert same_weights(load("run/last"), whole.agent) and load("run/last").act([0, 0]) == whole.agent.act([0, 0])


def constant(network, **biases):
    """A network with no hidden layer, whose outputs are these."""
    named = {name: np.zeros_like(array) for name, array in network.named().items()}
    for start, values in biases.items():
        (name,) = (name for name in named if name.replace(".", "_").startswith(start) and "biases" in name)
        named[name] += values
    return Packed.from_named(network.packing, named)


def one_row(action, reward=1.0):
    seen, no = jnp.zeros((1, 1, 1)), jnp.zeros((1, 1), bool)
    return {"replayed": Trajectory(seen, jnp.array([[action]]), jnp.full((1, 1), reward), seen, no, no, no, ~no)}


def losses_of(kind, space, action, policy, others=None, targets=None, **settings):
    algorithm = kind(hidden=(), gamma=0.5, n_step=1, normalize_observations=False, **settings)
    state = algorithm.init(Spaces(LINE, space), KEY)
    fields = {"policy": replace(state.policy, network=constant(state.policy.network, **policy))}
    fields |= {
        name: make(getattr(state, name)) for name, make in ((state._fields[1], others), ("targets", targets)) if make
    }
    return {
        name: float(x) for name, x in algorithm.update(state._replace(**fields), one_row(action), 0.0, KEY)[1].items()
    }


def both(first, second):
    return partial(constant, members_0=first, members_1=second)


QUARTER = {"mlp": np.log([1, 3])}  # The first action has a chance of a quarter.


def test_the_losses_of_choices_by_hand(float32_products):
    log4, of = np.log(4), lambda kind, *parts, **settings: losses_of(kind, Discrete(2), 0, *parts, **settings)
    assert of(BC, QUARTER) == pytest.approx({"policy": log4})
    # The target is 1 + 0.5 × 4, so the advantage is -1, and so is its size.
    assert of(MARWIL, QUARTER, partial(constant, biases=4), beta=2) == pytest.approx(
        {"policy": np.exp(-2) * log4, "critic": 1, "q": 4}
    )
    found = of(IQL, QUARTER, lambda own: (both(1, 5)(own[0]), constant(own[1], biases=2)), both(3, 1.5))
    assert found == pytest.approx({"value": 0.3 * 0.5**2, "critic": 1 + 9, "q": 3, "policy": np.exp(-1.5) * log4})
    found = of(CRR, QUARTER, partial(constant, members_0=7), partial(constant, members_0=4))
    assert found == pytest.approx({"critic": 16, "q": 7, "policy": log4})
    found = of(CQL, {"mlp": [1, 2]}, None, partial(constant, mlp=[10, 6]))
    assert found == pytest.approx({"critic": 9, "q": 1, "penalty": np.log(1 + np.e)})
    # The second action is worth more, but at a threshold of a half is too rare to be chosen.
    for threshold, later in ((0.5, 10), (0.3, 6)):
        parts = {"values": [1, 2], "imitation": np.log([3, 1])}, None, partial(constant, values=[10, 6])
        assert of(BCQ, *parts, threshold=threshold) == pytest.approx(
            {"critic": (later / 2) ** 2, "q": 1, "cloning": np.log(4 / 3)}
        )


def test_the_losses_of_continuous_actions_by_hand(float32_products):
    found = losses_of(
        TD3BC,
        UNIT,
        [0.25],
        {"mlp": np.arctanh(0.75)},
        both(-2, 5),
        lambda own: (own[0], both(8, 4)(own[1])),
        learning_rate=0,
    )
    assert found == pytest.approx({"critic": 25 + 4, "q": 1.5, "cloning": 0.25, "actor": 0.25 + 2.5})
    # With a constant critic, the penalty is twice the log of the actions' volume, which sampling estimates.
    found = losses_of(
        CQL, UNIT, [0.25], {"mlp": [0, 0]}, lambda own: (both(1, 5)(own[0]), own[1]), both(8, 4), samples=1000
    )
    assert (found["critic"], found["penalty"]) == pytest.approx((4 + 4, 2 * np.log(2)), abs=0.05)
    critics = {"critics_members_0": 1, "critics_members_1": 5, "decoder": np.arctanh(0.75)}
    targets = partial(constant, critics_members_0=8, critics_members_1=4)
    found = losses_of(BCQ, UNIT, [0.25], critics, partial(constant, biases=[2, 0, 0, 0]), targets)
    assert found == pytest.approx({"critic": 2.5**2 + 1.5**2, "q": 3, "cloning": 0.25 + 0.5, "actor": -1})


@pytest.mark.parametrize("distribution", ["gaussian", "squashed"])
def test_o3_and_n2_actions_are_rescaled_once_and_may_be_on_a_bound(distribution):
    episodes = [Episode(np.float32([[n], [0]]), np.float32([[7.5, 10]]), [0]) for n in range(4)]
    trainer = Trainer(
        BC(**TINY, learning_rate=0.005, distribution=distribution),
        data=Dataset(episodes, action_space=Box(0, 10, (2,))),
        **QUIET,
    )
    trainer.train(500)
    assert trainer.agent.act([1.0]) == pytest.approx([7.5, 10], abs=0.1)


def test_a_stand_in_is_cloned_and_never_bootstrapped_from():
    columns = {"obs": [[0.5], [1.5], [2.5], [3.5], [4.5]], "action": [0] * 4 + [1], "reward": [1, 2, 3, 4, 5]}
    np.savez("log.npz", **columns, terminals=[0, 1, 0, 0, 0], timeouts=[0, 0, 1, 0, 0])
    assert set(drawn(Trainer(BC(**TINY), data="log.npz")).reward) == {1, 2, 3, 4, 5}
    rows = drawn(Trainer(IQL(**TINY), data="log.npz"))
    found = set(zip(rows.reward, rows.next_observation[:, 0], rows.terminated, rows.truncated, strict=True))
    assert found == {(1, 1.5, False, False), (2, 1.5, True, False), (4, 4.5, False, True)}


@pytest.mark.parametrize(("limit", "expected"), [(3, 2), (500, 1.5)])
def test_a_done_at_the_environments_time_limit_bootstraps(limit, expected):
    np.savez("log.npz", obs=np.zeros((3, 4)), next_obs=np.zeros((3, 4)), action=[0] * 3, reward=[1] * 3, done=[0, 0, 1])
    iql, kwargs = IQL(**TINY, gamma=0.5, tau=0.1, expectile=0.5, learning_rate=0.01), {"max_episode_steps": limit}
    # Below the limit it is an end, for a third of the rows: v = 1 + (2/3) × 0.5 × v.
    found = Trainer(iql, "CartPole-v1", env_kwargs=kwargs, data="log.npz", **QUIET).train(500).losses["q"]
    assert found == pytest.approx(expected, abs=0.05)


def test_logs_give_the_views_that_acting_had():
    senses = {"preprocess": "frame_stack(3) clip_rewards", "previous_action": True, "previous_reward": True}
    env = partial(Masked, LINE, Discrete(3), "info")
    online = Trainer(
        replace(PLAIN_DQN, **senses, warmup=1000, rollout=60),
        env,
        record="logs",
        batch_mode="complete_episodes",
        **QUIET,
    )
    online.train(1)
    learning = online._progress.learning
    replay = jax.tree.map(jnp.asarray, jax.tree.unflatten(learning.structure, learning.leaves).replay)
    theirs = jax.tree.map(lambda x: np.asarray(x[0]), replay.sample(KEY, 400, 1)[0])
    ours = drawn(Trainer(BC(**TINY, **senses), env, data="logs"))
    for rows in (ours, theirs):  # No log has the mask of a final observation.
        rows.next_observation["action_mask"] = rows.next_observation["action_mask"] * ~rows.terminated[:, None]
    assert jax.tree.all(jax.tree.map(np.allclose, ours, theirs))


def test_a_policy_with_memory_is_cloned():
    class Knowing:
        def act(self, observation):
            self.cue = int(observation[0] > 0) if observation[0] else self.cue
            return self.cue

    data = Dataset(Collector(Recall, Knowing()).collect(episodes=20).episodes)
    trainer = Trainer(
        BC(**TINY, memory="gru", memory_size=8, sequence=4, learning_rate=0.01), Recall, data=data, **QUIET
    )
    trainer.train(200)
    assert evaluate(trainer.agent, Recall, 20).return_mean == 1


@pytest.mark.parametrize(
    ("algorithm", "env"),
    [
        (
            IQL(**TINY, memory="gru", memory_size=4, sequence=2),
            partial(Masked, UNIT, Dict(a=MultiDiscrete([2, 3]), b=UNIT), "observation"),
        ),
        (BCQ(**TINY, n_step=2), partial(Masked, Dict(a=Discrete(3), b=UNIT), Discrete(3), "info")),
        (CQL(**TINY, samples=2), partial(Sampled, UNIT, Dict(a=UNIT, b=Box(0, 4, (2,))))),
    ],
    ids=["iql", "bcq", "cql"],
)
def test_masks_memory_and_nested_spaces(algorithm, env):
    record(Trainer(SMALL["ppo"], env).agent, env, 10, explore=True, out="logs.parquet")
    report = Trainer(algorithm, env, data="logs.parquet", evaluation=Evaluation(50, 3), **QUIET).train(50)
    assert report.evaluation.episodes == 3 and np.isfinite(list(report.losses.values())).all()


def test_a_dataset_over_capacity_is_drawn_evenly_through_a_window_and_resumes_exactly(monkeypatch):
    small_blocks(monkeypatch, 2_000)
    data = Dataset(Episode(np.float32([[n]] * 5), [n % 2] * 4, [n] * 4) for n in range(200))
    bc = BC(hidden=(), batch=10, rollout=10, capacity=200)
    whole, seen = Trainer(bc, data=data, **QUIET), []
    assert whole.agent.weights()["normalizer.mean"] == pytest.approx(99.5)
    for _ in whole.iterate(600):
        seen.append(set(drawn(whole).reward))
    assert max(map(len, seen)) <= 40 and len(set.union(*seen)) == 200
    Trainer(bc, data=data, out="run", **QUIET).train(210)
    with pytest.raises(PacelineError, match="Pass data= again"):
        Trainer.resume("run")
    parts = Trainer.resume("run", data=data)
    parts.train(600)
    assert same_weights(parts.agent, whole.agent)


def test_each_source_has_its_share_of_every_batch_and_only_fresh_steps_are_counted():
    def paying(reward):
        return Dataset([Episode(np.float32([[0], [1]]), [0], [reward], terminated=True)])

    def with_rewards(terms):
        return terms.loss, {"ten": terms.target == 10, "hundred": terms.target == 100}

    dqn, data = (
        replace(PLAIN_DQN, batch=20, gamma=0, loss=with_rewards),
        {"env": 0.7, paying(10): 0.2, paying(100): 0.1},
    )
    report = Trainer(dqn, Counter, data=data, **QUIET).train(64)
    assert (report.losses["ten"], report.losses["hundred"], report.updates) == pytest.approx((0.2, 0.1, 6))
    assert report.collected.return_mean == 3


def test_init_starts_from_a_policy_takes_on_its_network_and_resumes_without_its_file():
    env = partial(Sampled, Box(-5, 5, (2,)), Discrete(3))
    record(Trainer(SMALL["ppo"], env).agent, env, 5, out="logs.parquet")
    Trainer(BC(**TINY, preprocess="frame_stack(2)"), env, data="logs.parquet", out="bc", **QUIET).train(50)
    cloned, ppo, options = load("bc/last"), PPO(rollout=16, epochs=1), {"init": "bc/last", "envs": 2, **QUIET}
    whole = Trainer(ppo, env, **options)
    assert same_weights(whole.agent, cloned) and whole.config.algorithm.hidden == (16,)
    whole.train(96)
    Trainer(ppo, env, out="run", **options).train(32)
    for algorithm, message in (
        (PPO(hidden=(3,)), r"has hidden=\(16,\), and PPO has \(3,\)"),
        (DQN(), "head=stochastic, and DQN has values"),
    ):
        with pytest.raises(PacelineError, match=message):
            Trainer(algorithm, env, **options)
    shutil.rmtree("bc")
    (parts := Trainer.resume("run", env)).train(96)
    assert same_weights(parts.agent, whole.agent) and not same_weights(whole.agent, cloned)


def test_init_fills_target_networks_and_warms_up_with_the_policy():
    first = Trainer(
        CQL(**TINY),
        Counter,
        data=Dataset(Collector(Counter, Trainer(PLAIN_DQN, Counter).agent).collect(episodes=2).episodes),
        **QUIET,
    )
    first.train(50)
    trainer = Trainer(DQN(epsilon=0, rollout=30), Counter, init=first.agent, record="logs", **QUIET)
    learning = trainer._progress.learning
    state = jax.tree.unflatten(learning.structure, learning.leaves).algorithm
    assert np.array_equal(state.target.vector, first.agent.policy.network.vector)
    trainer.train(30)
    assert {tuple(episode.actions) for episode in read("logs")} == {
        tuple(first.agent.act([t]) for t in (0.0, 1.0, 2.0))
    }


def test_a_recording_has_each_episode_once_with_the_chance_of_its_actions_across_a_crash(monkeypatch):
    monkeypatch.setattr("paceline.train.recording.BLOCK_BYTES", 300)
    dqn, options = replace(PLAIN_DQN, epsilon=0.5), {"record": True, "resume": True, "envs": 2, **QUIET}
    Trainer(dqn, Recall, out="whole", evaluation=Evaluation(64, 2), **options).train(192)
    Trainer(dqn, Recall, out="parts", **options).train(96)
    shutil.copytree("parts", "crashed")
    Trainer.resume("parts", Recall).train(256)
    shutil.copytree("parts/episodes", "crashed/episodes", dirs_exist_ok=True)
    Trainer.resume("crashed", Recall).train(192)
    whole = read("whole/episodes")
    assert outline(read("crashed/episodes")) == outline(whole) and len(whole) == sum(
        row["collected/episodes"] for row in metrics("whole")[1:]
    )
    chances = np.exp([episode.log_probs for episode in whole]).round(5)
    assert set(chances[:8].ravel()) == {0.5} and set(chances[12:].ravel()) == {0.25, 0.75}
    with pytest.raises(PacelineError, match="is in use"):
        Trainer(dqn, Recall, record="whole/episodes")


def test_other_data_is_not_taken_for_a_runs_own():
    Dataset(delayed(False, 5)).write("logs.parquet")
    Trainer(BC(**TINY), data="logs.parquet", out="run", **QUIET).train(50)
    Dataset(delayed(False, 6)).write("logs.parquet", overwrite=True)
    with pytest.raises(PacelineError, match="had other data than is now in"):
        Trainer.resume("run")
    with pytest.raises(PacelineError, match="another run: its data"):
        Trainer(BC(**TINY), data="logs.parquet", out="run", resume=True)
    assert Trainer.resume("run", data="logs.parquet").train(100).steps == 100


def test_runs_that_cannot_work_are_refused():
    data = Dataset(delayed(False, 5))
    for arguments, options, message in [
        ((BC(), Counter), {}, "BC learns from logs"),
        ((PPO(),), {}, "An environment is needed"),
        ((PPO(),), {"data": data}, "only from its own fresh steps"),
        ((TD3BC(),), {"data": data}, "TD3BC needs actions that are in a Box"),
        ((DQN(),), {"data": {"env": 1, data: 1}}, "An environment is needed"),
        ((DQN(prioritized=True),), {"data": data}, "Leave out prioritized"),
        ((BC(), Counter), {"data": data}, r"observation has the shape \(2,\), which does not fit"),
        ((BC(),), {"data": {data: 1, Dataset(delayed(False, 2)): 1e-4}}, "has no row in a batch of 256"),
        ((BC(),), {"data": data, "evaluation": Evaluation(10)}, "needs an environment to play in, or data"),
    ]:
        with pytest.raises(PacelineError, match=message):
            Trainer(*arguments, **options)


@needs_data
def test_a_policy_from_logs_that_may_be_scaled_is_not_played_as_if_they_were_not():
    path = DATA / "rllib-json/pendulum_expert_sac_50eps.zip"
    with pytest.raises(PacelineError, match="unit_actions=True"):
        Trainer(BC(), "Pendulum-v1", data=path)
    with pytest.raises(PacelineError, match="may be scaled"):
        evaluate(Trainer(BC(**TINY), data=path).agent, "Pendulum-v1")
    trainer = Trainer(
        BC(hidden=(64, 64), learning_rate=3e-3), "Pendulum-v1", data=read(path, unit_actions=True), **QUIET
    )
    trainer.train(2_000)
    assert evaluate(trainer.agent, episodes=20, envs=20).return_mean > -250
    assert Trainer(
        SAC(), "Pendulum-v1", init=Trainer(CQL(**TINY), "Pendulum-v1", data=read(path, unit_actions=True)).agent
    )


def test_the_commands_record_clone_mix_and_tune(capsys):
    small = ["--hidden", "8", "--rollout", "16", "--eval-episodes", "2", "--quiet", "--no-preset"]
    assert main(["train", "ppo", "CartPole-v1", "--steps", "0", "--out", "first", *small]) == 0
    assert main(["record", "first/best", "--episodes", "6", "--envs", "4", "--explore", "--out", "logs"]) == 0
    assert main(["record", "first/best", "--out", "logs"]) == 2 and len(read("logs")) == 6
    assert main(["train", "bc", "--data", "logs", "--steps", "16", "--out", "clone", *small[:4]]) == 0
    assert main(["eval", "clone/best", "CartPole-v1", "--episodes", "2"]) == 0
    mixed = ["--data", "env=0.75", "--data", "logs=0.25", "--init", "clone/best", "--record"]
    assert main(["train", "iql", "CartPole-v1", *mixed, "--steps", "32", "--out", "tuned", *small]) == 0
    capsys.readouterr()
    assert (
        main(["resume", "tuned", "--steps", "64", "--json"]) == 0
        and json.loads(capsys.readouterr().out)["updates"] == 64
    )
    assert read("tuned/episodes").has_log_probs and Path("tuned/init").exists()
