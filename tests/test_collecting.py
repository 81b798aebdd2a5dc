import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Discrete
from pytest import approx
from toys import SMALL, UNIT, Clock, Clocked, Constant, Counter, Keep, counters, same_weights

from paceline import (
    Batch,
    Callback,
    Collector,
    Episode,
    Evaluation,
    Learner,
    PacelineError,
    Trainer,
    evaluate,
    load,
)

MODES = ["truncate_episodes", "complete_episodes"]


def test_e2_no_row_leads_from_a_final_observation_to_a_reset():
    batch = Collector(Counter, Constant()).collect(steps=6).batch
    assert batch["observation"].ravel().tolist() == batch["t"].tolist() == [0, 1, 2, 0, 1, 2]
    assert batch["next_observation"].ravel().tolist() == [1, 2, 3, 1, 2, 3]
    assert batch["reward"].tolist() == [1] * 6 and batch["episode"].tolist() == [0, 0, 0, 1, 1, 1]
    assert batch["terminated"].tolist() == [False, False, True] * 2 and not batch["truncated"].any()


def test_s6_statistics_weigh_every_episode_alike():
    stats = Collector(counters(3, 9), Constant(), envs=2).collect(steps=18).stats
    assert (stats.episodes, stats.steps, stats.returns, stats.lengths) == (4, 18, (3, 3, 3, 9), (3, 3, 3, 9))
    assert (stats.return_mean, stats.length_mean) == (4.5, 4.5)
    assert stats.return_std == stats.length_std == approx(6.75**0.5)


def test_s2_means_are_none_until_an_episode_ends():
    collector = Collector(Counter, Constant())
    stats = collector.collect(steps=2).stats
    assert (stats.episodes, stats.steps, stats.returns) == (0, 2, ())
    assert stats.return_mean is stats.return_std is stats.length_mean is stats.length_std is None
    result = collector.collect(steps=1)
    assert result.stats.returns == (3,) and len(result.episodes[0]) == 3 and len(result.batch) == 1


@pytest.mark.parametrize("envs", [1, 3, 8])
@pytest.mark.parametrize("count", [1, 5, 7])
def test_counts_are_exact_for_any_number_of_copies(envs, count):
    assert Collector(counters(2, 5), Constant(), envs=envs).collect(steps=count).batch.env_steps == count
    result = Collector(counters(2, 5), Constant(), envs=envs).collect(episodes=count)
    assert result.stats.episodes == len(result.episodes) == count and result.stats.steps == sum(result.stats.lengths)


def test_short_episodes_are_not_favoured():
    assert evaluate(Constant(), counters(1, 9), 6, envs=2).return_mean == 5


def test_batches_are_of_fixed_size_or_of_whole_episodes():
    cut, whole = Keep(), Keep()
    for mode, keep in zip(MODES, (cut, whole), strict=True):
        Trainer(Clocked(4), counters(3, 7), envs=2, batch_mode=mode, callbacks=keep, loggers=[]).train(30)
    assert [len(batch) for batch in cut.batches] == [8] * 4
    assert [report.losses["rows"] for report in whole.reports] == [len(batch) for batch in whole.batches] == [13] * 3
    for batch in whole.batches:
        assert len(set(batch["episode"])) == (batch["t"] == 0).sum() == batch["terminated"].sum() == 3


@pytest.mark.parametrize("mode", MODES)
def test_one_callback_sees_each_episode_as_it_stood_in_either_mode(mode):
    class Watch(Keep):
        def on_episode_start(self, episode):
            assert (len(episode), episode.observations.tolist(), episode.infos) == (0, [[0]], [{"t": 0}])
            episode.user["lengths"] = []

        def on_episode_step(self, episode):
            assert episode.observations[-1] == len(episode) == len(episode.rewards) == episode.infos[-1]["t"]
            assert episode.terminated == (len(episode) == (3, 11)[episode.env])
            episode.user["lengths"].append(len(episode))

    watch = Watch()
    Trainer(Clocked(4), counters(3, 11), envs=2, batch_mode=mode, callbacks=[watch], loggers=[]).train(50)
    assert [len(episode) for episode in watch.ended] == [
        n for report in watch.reports for n in report.collected.lengths
    ]
    assert {len(episode) for episode in watch.ended} == {3, 11}
    for episode in watch.ended:
        assert episode.user["lengths"] == list(range(1, len(episode) + 1)) and not episode.evaluating
        assert (
            episode.observations.ravel().tolist()
            == [info["t"] for info in episode.infos]
            == list(range(len(episode) + 1))
        )


def test_hooks_run_in_step_then_copy_order():
    class Order(Keep):
        def on_episode_step(self, episode):
            self.reports.append((episode.env, len(episode)))

    order = Order()
    Collector(counters(2, 3), Constant(), envs=2, callbacks=order).collect(steps=6)
    assert order.reports == [(0, 1), (1, 1), (0, 2), (1, 2), (0, 1), (1, 3)]


def test_watching_changes_nothing_that_is_learned():
    plain, watched = (Trainer(SMALL["ppo"], "Pendulum-v1", callbacks=each, loggers=[]) for each in ([], [Keep()]))
    assert plain.train(512).losses == watched.train(512).losses and same_weights(plain.agent, watched.agent)


def test_training_and_evaluation_metrics_are_kept_apart():
    class Mark(Callback):
        def on_episode_end(self, episode):
            episode.log("where", 100 if episode.evaluating else 1)

    report = Trainer(Clocked(), Counter, callbacks=Mark(), evaluation=Evaluation(1), loggers=[]).train(1)
    assert (report.collected.metrics["where"].max, report.evaluation.metrics["where"].min) == (1, 100)


def test_s1_a_transform_changes_learning_and_no_statistic():
    class Clip(Keep):
        def transform(self, batch):
            np.clip(batch["reward"], -1, 1, out=batch["reward"])
            return batch

    clip, kwargs = Clip(), {"rewards": [10, -3, 5]}
    trainer = Trainer(
        Clocked(3), Counter, env_kwargs=kwargs, envs=1, callbacks=clip, evaluation=Evaluation(1, 1), loggers=[]
    )
    report = trainer.train(3)
    assert (
        report.losses["reward"] == approx(1 / 3) and report.collected.return_mean == report.evaluation.return_mean == 12
    )
    assert clip.ended[1].rewards.tolist() == clip.batches[0]["reward"].tolist() == [10, -3, 5]
    assert Trainer(SMALL["ppo"], Counter, env_kwargs=kwargs, loggers=[]).train(500).collected.return_mean == 12


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda batch: None, "must return the batch"),
        (lambda batch: batch.timeslices(2)[0], "must keep all 4 rows"),
        (lambda batch: batch.__setitem__("reward", [0, np.nan, 0, 0]) or batch, "reward is NaN"),
        (lambda batch: batch.__setitem__("observation", np.zeros((4, 2))) or batch, r"observation has shape \(2,\)"),
        (lambda batch: batch.__setitem__("action", [0, 9, 0, 0]) or batch, "action holds 9"),
    ],
)
def test_a_bad_transform_is_named(change, message):
    callback = Callback()
    callback.transform = change
    with pytest.raises(PacelineError, match=message):
        Trainer(Clocked(), lambda: Counter(action_space=Discrete(8)), envs=1, callbacks=callback, loggers=[]).train(1)


def test_a_misspelt_hook_is_refused():
    class Typo(Callback):
        def on_episode_ends(self, episode): ...

    with pytest.raises(PacelineError, match="Did you mean 'on_episode_end'"):
        Collector(Counter, Constant(), callbacks=[Typo()])


def test_a6_an_environment_that_writes_in_place_cannot_change_the_record():
    class InPlace(Counter):
        observation, info = np.zeros(1, np.float32), {"nested": [0]}

        def reset(self, **arguments):
            self.observation[:], self.info["nested"][0] = super().reset(**arguments)[0], 0
            return self.observation, self.info

        def step(self, action):
            self.observation[:], *rest, _ = super().step(action)
            action[:], self.info["nested"][0] = 0, self.t
            return self.observation, *rest, self.info

    episodes = Collector(lambda: InPlace(action_space=UNIT), Constant([0.5]), envs=2).collect(episodes=2).episodes
    for episode in episodes:
        assert episode.observations.ravel().tolist() == [info["nested"][0] for info in episode.infos] == [0, 1, 2, 3]
        assert episode.actions.ravel().tolist() == [0.5] * 3
    with pytest.raises(ValueError, match="read-only"):
        episodes[0].rewards[0] = 5


def clock_envs():
    made = []

    def make():
        made.append(Counter([1] * (2 + len(made) % 2), action_space=Discrete(8)))
        return made[-1]

    return make, made


class CountsItsSteps:
    def reset_episode(self):
        self.steps = -1

    def act(self, observation):
        self.steps += 1
        return self.steps


@pytest.mark.parametrize("kind", ["scripted", "policy"])
@pytest.mark.parametrize("path", ["steps", "evaluate"])
def test_reset_episode_clears_one_environments_carry(kind, path):
    agent = CountsItsSteps() if kind == "scripted" else Trainer(Clocked(), clock_envs()[0], envs=1).agent
    make, made = clock_envs()
    if path == "steps":
        collector = Collector(make, agent, envs=2)
        for steps in (3, 1, 5):  # Odd counts leave a copy idle, and its carry must wait.
            collector.collect(steps=steps)
        collector.collect(steps=2)
    else:
        evaluate(agent, make, 4, envs=2)
    assert [env.actions[:4] for env in made] == [[0, 1, 0, 1], [0, 1, 2, 0]]


@pytest.mark.parametrize("mode", MODES)
def test_reset_episode_runs_in_training_and_its_evaluation(mode):
    make, made = clock_envs()
    Trainer(Clocked(1), make, envs=2, batch_mode=mode, evaluation=Evaluation(100, 4), loggers=[]).train(12)
    assert [env.actions[:4] for env in made] == [[0, 1, 0, 1], [0, 1, 2, 0]] * 2


def test_reset_episode_runs_in_a_learner_and_a_loaded_agent():
    env = Counter([1, 1], action_space=Discrete(8))
    learner = Learner(Clocked(3), env.observation_space, env.action_space)
    for _ in range(2):
        observation, ended = env.reset()[0], False
        while not ended:
            observation, reward, ended, cut, _ = env.step(learner.act(observation))
            learner.observe(reward, observation, ended, cut)
    assert env.actions == [0, 1, 0, 1]

    learner.agent.save("clock")
    with pytest.raises(PacelineError, match="your own network, Clock"):
        load("clock")
    agent = load("clock", network=lambda spaces: Clock(np.ones(1, np.float32)))
    assert [agent.act(observation), agent.act(observation), agent.reset_episode(), agent.act(observation)] == [
        0,
        1,
        None,
        0,
    ]
    assert agent.log_prob([observation] * 3, [0, 1, 5]).tolist() == [0, 0, -np.inf]


def test_collector_reset_starts_over_and_copies_start_apart():
    agent = Trainer(SMALL["ppo"], "CartPole-v1").agent
    collector = Collector("CartPole-v1", agent, envs=4, explore=True)
    first = collector.collect(steps=400).batch
    collector.reset()
    assert np.array_equal(collector.collect(steps=400).batch["observation"], first["observation"])
    starts = first["observation"][first["t"] == 0]
    neighbour = Collector("CartPole-v1", agent, envs=4, seed=1).collect(steps=4).batch["observation"]
    assert len(np.unique([*starts, *neighbour], axis=0)) == len(starts) + 4 > 8


@pytest.mark.parametrize(
    ("name", "env"), [("ppo", "CartPole-v1"), ("ppo", "Pendulum-v1"), ("dqn", "CartPole-v1"), ("sac", "Pendulum-v1")]
)
def test_recorded_log_probs_are_the_agents_own(name, env):
    agent = Trainer(SMALL[name], env).agent
    batch = Collector(env, agent, explore=True).collect(steps=50).batch
    assert batch["log_prob"] == approx(agent.log_prob(batch["observation"], batch["action"]), abs=1e-3)


def test_densities_are_in_the_environments_units():
    agent, actions = Trainer(SMALL["sac"], "Pendulum-v1").agent, np.linspace(-1.9999, 1.9999, 4001)
    density = np.exp(agent.log_prob(np.zeros((4001, 3)), actions[:, None]))
    assert np.trapezoid(density, actions) == approx(1, abs=0.01)


def test_an_episode_with_no_end_is_cut_with_a_warning(monkeypatch, caplog):
    monkeypatch.setattr("paceline.collect.sampler.LONGEST_EPISODE", 20)
    assert evaluate(Constant(), "CliffWalking-v1", 2).lengths == (20, 20)
    assert caplog.text.count("time limit") == 1
    assert evaluate(Constant(), "CliffWalking-v1", 1, env_kwargs={"max_episode_steps": 30}).lengths == (30,)


def test_a_collector_goes_on_cleanly_after_an_environment_fails():
    env = Counter([1, np.nan, 1])
    collector = Collector(env, Constant())
    with pytest.raises(PacelineError, match="reward is NaN"):
        collector.collect(steps=3)
    env.pay([2, 2])
    assert collector.collect(episodes=1).episodes[0].rewards.tolist() == [2, 2]


def test_timeslices_copy_and_join_again():
    batch = Collector("CartPole-v1", Constant(), envs=3).collect(steps=20).batch
    slices = batch.timeslices(8)
    assert [(each.env_steps, each.agent_steps) for each in slices] == [(8, 8), (8, 8), (4, 4)]
    joined = Batch.concat(slices)
    for name, values in batch.policies["default"].items():
        np.testing.assert_array_equal(joined[name], values)
        assert not np.shares_memory(slices[0][name], values)


def test_an_episode_checks_its_lengths_and_its_logs():
    episode = Episode([0, 1, 2], [5, 6], [1, 0.5], terminated=True)
    assert (len(episode), episode.rewards.sum(), episode.log_probs) == (2, 1.5, None)
    with pytest.raises(PacelineError, match="one more observation"):
        Episode([0, 1], [5, 6], [1, 1])
    for value in (np.nan, "high", [1, 2], None):
        with pytest.raises(PacelineError, match="one finite number"):
            episode.log("name", value)


def test_a_learner_equals_a_trainer_on_the_same_experience():
    trainer, env = Trainer(SMALL["dqn"], Counter, seed=3, loggers=[]), Counter()
    learner, reports = Learner(SMALL["dqn"], env.observation_space, env.action_space, seed=3), []
    observation, _ = env.reset()
    for _ in range(96):
        observation, reward, terminated, truncated, _ = env.step(learner.act(observation))
        reports.append(learner.observe(reward, observation, terminated, truncated))
        observation = env.reset()[0] if terminated else observation
    last = trainer.train(96)
    assert [report.steps for report in reports if report] == [16, 32, 48, 64, 80, 96]
    assert (reports[-1].losses, reports[-1].collected) == (last.losses, last.collected)
    assert same_weights(learner.agent, trainer.agent)


def test_a_learner_refuses_misuse_and_notices_an_unannounced_reset():
    env = gymnasium.make("CartPole-v1")
    learner, zero = Learner(Clocked(2), env.observation_space, Discrete(8)), np.zeros(4)
    with pytest.raises(PacelineError, match="Call act first"):
        learner.observe(1, zero, False, False)
    learner.act(zero)
    with pytest.raises(PacelineError, match="called twice"):
        learner.act(zero)
    with pytest.raises(PacelineError, match="At step 1, the reward is NaN"):
        learner.observe(np.nan, zero, False, False)
    learner.observe(1, zero + 1, False, False)
    assert learner.act(zero) == 0
    assert learner.observe(5, zero, True, False).collected.returns == (5,)
