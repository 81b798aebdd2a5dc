"""Off-policy estimates."""

import json
import runpy
from dataclasses import replace
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Discrete
from logs import DATA, needs_data
from toys import SMALL, UNIT, Masked, Recall, metrics, same_weights

from paceline import BC, Collector, Dataset, Episode, Evaluation, PacelineError, Trainer, estimate, load, read
from paceline.cli import main
from paceline.ope.evidence import Evidence

KNOWN = runpy.run_path(str(Path(__file__).parent.parent / "examples/known_values.py"))
WEIGHING = ["is", "pdis", "wis", "wpdis"]
QUIET = {"loggers": []}


def logged(*episodes, chance=0.5):
    def episode(actions, rewards):
        log_probs = None if chance is None else np.full(len(actions), np.log(chance))
        return Episode(np.zeros(len(actions) + 1, int), actions, rewards, terminated=True, log_probs=log_probs)

    return Dataset([episode(*each) for each in episodes], action_space=Discrete(2))


def always(*chances):
    return lambda observations: np.tile(chances, (len(observations), 1))


def values(estimates):
    return {name: each.value for name, each in estimates.items()}


def test_the_known_bandit():
    data = logged(([0], [1]), ([0], [1]), ([1], [0]))
    found = estimate(always(0.8, 0.2), data, estimators="is wis dm dr", model=lambda _, actions: 1.0 - actions)
    assert values(found) == pytest.approx(
        {"behavior": 0.6667, "is": 1.0667, "wis": 0.8889, "dm": 0.8, "dr": 0.8}, abs=5e-5
    )


def test_the_known_two_episodes():
    found = estimate(always(0.8, 0.2), logged(([0, 0], [1, 2]), ([1, 1], [2, 4])), gamma=0.5, estimators=WEIGHING)
    assert values(found) == pytest.approx(
        {"behavior": 3, "is": 2.88, "pdis": 2.64, "wis": 2.1176, "wpdis": 2.2588}, abs=5e-5
    )
    assert found["is"].ess == pytest.approx(1.1245, abs=5e-5) and found["is"].difference.value == pytest.approx(-0.12)


def test_o4_and_o5_episodes_of_two_lengths():
    data, target = logged(([0, 0], [1, 2]), ([1], [3])), always(0.8, 0.2)
    found = estimate(target, data, gamma=0.5, estimators=WEIGHING)
    assert values(found) == pytest.approx(
        {"behavior": 2.5, "is": 3.16, "pdis": 2.68, "wis": 2.1351, "wpdis": 2.2649}, abs=5e-5
    )
    assert found["wis"].ess == pytest.approx(1.3051, abs=5e-5)
    # wdr with a model of 1: 1 + (1.6 × 0.5 + 0.4 × 2) / 2 + 0.5 × 2.56 × 1 / 2.96.
    for fixed, expected in ((0, [2.68, 0, 2.2649]), (1, [2.44, 1, 2.2324])):
        found = estimate(target, data, gamma=0.5, estimators="dr dm wdr", model=lambda *_, fixed=fixed: fixed)
        assert list(values(found).values())[1:] == pytest.approx(expected, abs=5e-5)


def test_o6_no_overlap_huge_weights_and_no_probabilities():
    never = estimate(always(0, 1), logged(*[([0], [1]), ([0], [3])] * 50))
    for name, each in list(never.items())[1:]:
        assert (each.ess, each.reliable) == (0, False) and "never" in each.reason, name
        assert each.value is None or (each.low <= 1 and each.high >= 3)
    long = estimate(always(1, 0), logged(*[([0] * 2000, [n] * 2000) for n in (1, 2)]), estimators=WEIGHING)
    assert (long["wis"].value, long["wpdis"].value, long["is"].value) == (
        pytest.approx(3000),
        pytest.approx(3000),
        None,
    )
    assert json.dumps({name: each.to_json() for name, each in long.items()}, allow_nan=False)
    unknown = logged(*[([0], [1]), ([1], [0])] * 50, chance=None)
    with pytest.raises(PacelineError, match=r"which is, dr must know\. Use dm"):
        estimate(always(0.8, 0.2), unknown, estimators="is dm dr")
    assert values(estimate(always(0.8, 0.2), unknown)) == pytest.approx({"behavior": 0.5, "dm": 0.8})


@needs_data
def test_open_bandit():
    def uniform(name):
        data = read(DATA / "csv" / name)
        return estimate(always(*[1 / data.action_space.n] * data.action_space.n), data, estimators="is wis")

    men, women, truth = uniform("obd-bts-men.csv"), uniform("obd-bts-women.csv.gz"), uniform("obd-random-men.csv.gz")
    assert values(men) == pytest.approx({"behavior": 0.0069, "is": 0.0030086, "wis": 0.0031894}, abs=5e-8)
    assert values(women) == pytest.approx({"behavior": 0.0046, "is": 0.0074376, "wis": 0.0023730}, abs=5e-8)
    assert (men["is"].ess, women["is"].ess) == pytest.approx((655.7, 2.1), abs=0.05)
    assert men["is"].reliable and men["is"].low < truth["behavior"].high and truth["behavior"].low < men["is"].high
    assert not women["is"].reliable and "effective sample size is 2.0" in women["is"].reason
    assert women["wis"].low <= 0 and women["wis"].high >= 1


def test_an_episodes_influence_is_how_far_counting_it_more_moves_the_estimate():
    rng = np.random.default_rng(0)
    lengths = rng.integers(1, 6, 7)
    logs = Evidence(rng.normal(size=lengths.sum()), lengths, 0.9, rng.normal(size=lengths.sum()), None)
    sampled = logs.normalized(logs.rewards)
    for episode, start in enumerate(logs.starts):
        more = Evidence(logs.rewards, lengths, 0.9, logs.log_ratios + 1e-6 * (np.arange(lengths.sum()) == start), None)
        assert 7e6 * (more.normalized(logs.rewards).value - sampled.value) == pytest.approx(
            sampled.influence[episode], abs=1e-4
        )


@pytest.mark.parametrize("name", ["3 states, 4 steps", "bandit, 500 rows"])
def test_reliable_intervals_hold_the_truth(name):
    figures = KNOWN["tally"](KNOWN["TASKS"][name], 200)
    assert all(count > 150 and share >= 0.9 for count, share, _ in figures.values()), figures
    assert "bandit" in name or figures["dr"][2] < figures["is"][2] / 2


def test_rare_rewards_never_give_a_narrow_interval():
    none, one = (estimate(always(0.8, 0.2), logged(([1], [paid]), *[([0], [0]), ([1], [0])] * 100)) for paid in (0, 1))
    assert all(not each.reliable and each.high >= 1 for each in none.values())
    assert all(each.reliable and 0.015 < each.high < 0.06 for each in one.values())


def test_the_difference_is_paired():
    rng = np.random.default_rng(0)
    data = logged(
        *(
            ([action], [reward])
            for action, reward in zip(rng.integers(2, size=4000), rng.normal(size=4000), strict=True)
        )
    )
    found = estimate(always(0.51, 0.49), data, estimators="wis")["wis"]
    assert found.difference.low < 0 < found.difference.high < (found.high - found.low) / 6


@pytest.mark.parametrize(
    ("data", "target", "reason"),
    [
        ([([0], [1])] * 500, always(0.99, 0.01), "At 1.0% of steps"),
        ([([0], [1]), ([1], [2])] * 500, always(0.5, 0.5), "average 5, not 1"),
    ],
)
def test_logs_that_cannot_support_a_target_say_so(data, target, reason):
    found = estimate(target, logged(*data, chance=1 if "steps" in reason else 0.1), estimators="wis")["wis"]
    assert not found.reliable and reason in found.reason and found.scalars().keys() == {"reliable", "ess"}


def test_an_action_that_is_missing_in_one_state_only_is_noticed():
    rng = np.random.default_rng(0)
    pairs = [(state, rng.integers(2) if state else rng.integers(1, 3)) for state in rng.integers(2, size=2000)]
    data = Dataset(Episode([s, s], [a], [a], terminated=True, log_probs=[np.log(0.5)]) for s, a in pairs)
    assert not any(each.reliable for each in list(estimate(always(0.3, 0.4, 0.3), data).values())[1:])


def test_no_episode_is_scored_by_a_model_that_saw_it():
    seen = []

    class Own:
        name, needs_model = "own", True

        def __call__(self, logs):
            seen.append(logs.model.q)
            return logs.returns + 1

    found = estimate(always(1, 0), logged(([0], [1000]), *[([0], [0])] * 99, chance=1), estimators=Own())
    assert (
        seen[0][0] == 0
        and seen[0].max() == 1000 / 80
        and (found["own"].value, found["own"].difference.value) == (11, 1)
    )


def test_magic_follows_a_right_model_and_leaves_a_wrong_one():
    task = KNOWN["TASKS"]["3 states, 4 steps"]
    found = estimate(
        lambda states: task.target[states], task.logs(0), gamma=0.9, estimators="dm wdr magic", model=lambda *_: 50
    )
    assert found["dm"].value == 50 and found["wdr"].low < found["magic"].value < found["wdr"].high + 1
    assert not found["dm"].reliable
    found = task.estimates(0, "dm wdr magic")
    assert found["magic"].value == pytest.approx(found["dm"].value, abs=0.01)


@pytest.mark.parametrize(
    ("algorithm", "env"),
    [
        (replace(SMALL["ppo"], memory="gru", memory_size=4, previous_action=True, previous_reward=True), Recall),
        (
            replace(SMALL["dqn"], preprocess="frame_stack(3)", epsilon=0.3, warmup=0),
            lambda: Masked(UNIT, Discrete(3), "info"),
        ),
        (SMALL["ppo"], lambda: gymnasium.make("Pendulum-v1", max_episode_steps=5)),
    ],
    ids=["memory", "masks and frames", "continuous"],
)
def test_a_policy_scored_on_its_own_logs_has_weights_of_one(algorithm, env):
    trainer = Trainer(algorithm, env, **QUIET)
    trainer.train(1)
    data = Dataset(Collector(env, trainer.agent, envs=4, explore=True).collect(episodes=40).episodes)
    found = estimate(trainer.agent, data, estimators=WEIGHING, explore=True)
    assert list(values(found).values()) == pytest.approx([data.return_mean] * 5, rel=1e-3)
    assert found["is"].reliable and found["is"].ess == pytest.approx(40) and found["is"].scored == "sampling"


def test_the_greedy_policy_is_the_one_that_act_deploys():
    agent = Trainer(SMALL["ppo"], Recall, **QUIET).agent
    episodes = Collector(Recall, agent, envs=4, explore=True).collect(episodes=200).episodes
    followed = [
        all(agent.act(seen) == action for seen, action in zip(x.observations, x.actions, strict=False))
        for x in episodes
    ]
    terms = [same * x.rewards.sum() / np.exp(x.log_probs.sum()) for same, x in zip(followed, episodes, strict=True)]
    found = estimate(agent, Dataset(episodes), estimators="is")["is"]
    assert found.value == pytest.approx(np.mean(terms)) and found.scored == "greedy" and any(followed)


def test_a_network_is_unreliable_for_a_target_that_lasts_far_longer_than_the_logs():
    """Each step pays 1, up to 100, and only action 0 can end the episode. The logs last about 20 steps."""
    rng, episodes = np.random.default_rng(0), []
    for actions in rng.integers(2, size=(400, 100)):
        length = 1 + np.append((actions == 0)[:-1] & (rng.random(99) < 0.1), True).argmax()
        seen = rng.random((length + 1, 1), np.float32)
        episodes.append(Episode(seen, actions[:length], np.ones(length), terminated=True))
    found = estimate(always(0, 1), Dataset(episodes))
    assert found["behavior"].value < 25 and not found["dm"].reliable and "discounted steps" in found["dm"].reason


@pytest.mark.parametrize("sign", [1, -1])
def test_an_unreliable_interval_is_wide_though_the_logged_returns_are_all_alike(sign):
    expert = logged(*[([0] * 10, [sign * (1 + number / 1e6)] * 10) for number in range(50)], chance=0.99)
    for name, each in list(estimate(always(0.5, 0.5), expert).items())[1:]:
        assert not each.reliable and each.high - each.low >= 10, name
        assert each.difference.high - each.difference.low >= 10, name


def drifting(actions):
    """Three steps, where an action moves the place and the reward is the place reached."""
    rng = np.random.default_rng(0)
    for own in actions:
        places = np.cumsum([rng.normal(), *own[:, 0]])
        yield Episode(np.float32(places[:, None]), np.float32(own), places[1:], log_probs=np.full(3, -np.log(2)))


def test_only_dm_scores_a_deterministic_continuous_policy_and_only_near_the_logs():
    steady = Dataset(drifting(np.full((50, 3, 1), 0.6)), action_space=UNIT)
    trainer = Trainer(BC(hidden=(), learning_rate=0.02, batch=32), data=steady, **QUIET)
    trainer.train(300)
    rng, taken = np.random.default_rng(0), trainer.agent.act([0.0]).item()
    found = estimate(trainer.agent, Dataset(drifting(rng.uniform(-1, 1, (1000, 3, 1))), action_space=UNIT))
    direct = found["dm"]
    assert direct.reliable and direct.low < 6 * taken < direct.high and abs(direct.value - 6 * taken) < 0.3
    allowed_for_bias = 2 * direct.difference.value / 4
    assert direct.high - direct.low - allowed_for_bias < 1.5
    assert all(x.value is None and "only dm" in x.reason for name, x in found.items() if name not in ("behavior", "dm"))
    far = estimate(
        trainer.agent,
        Dataset(drifting(rng.normal(-0.5, 0.1, (1000, 3, 1)).clip(-1, 1)), action_space=UNIT),
        estimators="dm",
    )
    assert not far["dm"].reliable


def bandit_logs(count, seed):
    """The second action pays 1 more."""
    rng = np.random.default_rng(seed)
    actions = (rng.random(count) < 0.6).astype(int)
    chances = np.log(np.where(actions, 0.6, 0.4))
    return Dataset(
        Episode([0, 0], [a], [a + rng.random()], terminated=True, log_probs=[p])
        for a, p in zip(actions, chances, strict=True)
    )


def test_with_no_environment_the_first_reliable_estimate_chooses_best(caplog):
    bc, data = BC(hidden=(), batch=32, rollout=20, learning_rate=0.03), bandit_logs(300, 0)
    evaluation = Evaluation(20, data=bandit_logs(300, 1), estimators=["wis", "dm"], explore=True)
    trainer = Trainer(bc, data=data, evaluation=evaluation, out="run", loggers=["csv"])
    reports = list(trainer.iterate(60))
    scores = {report.steps: report.estimates["wis"].value for report in reports}
    assert list(scores) == [0, 20, 40, 60] and all(report.evaluation is None for report in reports)
    assert load("run/best").about["steps"] == max(scores, key=scores.get) and trainer.best_score == max(scores.values())
    assert [row["estimates/wis/value"] for row in metrics("run")] == list(scores.values()) and not caplog.records
    assert "estimates/dm/difference/low" in Path("run/metrics.csv").read_text()

    few = Trainer(bc, data=data, evaluation=replace(evaluation, data=bandit_logs(12, 1)), out="few", **QUIET)
    assert few.train(60, stop_at=0).steps == 60 and few.best_score is None and load("few/best").about["steps"] == 60
    assert caplog.text.count("the policy best is last") == 1 and "estimates/wis/value" not in metrics("few")[-1]
    assert same_weights(few.agent, trainer.agent)
    with pytest.raises(PacelineError, match=r"Dataset\.split"):
        Trainer(bc, data=data, evaluation=Evaluation(20, estimators="wis"))


def test_with_no_data_estimators_read_the_episodes_since_the_last_evaluation_and_change_nothing():
    def run(out, steps, **options):
        trainer = Trainer(
            replace(SMALL["dqn"], prioritized=False),
            Recall,
            data={"env": 0.5, logs: 0.5},
            envs=2,
            out=out,
            resume=True,
            **options,
            **QUIET,
        )
        return trainer, list(trainer.iterate(steps))

    logs = Dataset(Collector(Recall, Trainer(SMALL["ppo"], Recall).agent).collect(episodes=5).episodes)
    evaluation = Evaluation(96, 2, estimators="wpdis")
    whole, reports = run("whole", 192, evaluation=evaluation)
    assert [report.steps for report in reports if report.estimates] == [96, 192] and reports[0].evaluation
    for end in (3, 6):
        returns = [each for report in reports[end - 2 : end + 1] for each in report.collected.returns]
        behavior = reports[end].estimates["behavior"]
        assert (behavior.ess, behavior.value) == (len(returns), pytest.approx(np.mean(returns)))
    run("parts", 128, evaluation=evaluation)
    assert run("parts", 192, evaluation=evaluation)[1][-1].estimates == reports[-1].estimates
    assert same_weights(run("plain", 192)[0].agent, whole.agent)


def test_the_commands(capsys):
    bandit_logs(300, 0).write("logs.parquet")
    Path("run.toml").write_text(
        'algorithm = "bc"\ndata = "logs.parquet"\nholdout = 0.5\nhidden = []\nlearning_rate = 0.03\n'
        'steps = 100\nout = "run"\n'
        '[evaluation]\nevery = 100\nestimators = ["dr", "is"]\n'
    )
    assert main(["train", "--config", "run.toml"]) == 0 and "dr 1." in capsys.readouterr().err
    assert main(["resume", "run", "--steps", "200", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["estimates"]["behavior"]["ess"] == 150
    assert main(["ope", "run/best", "logs.parquet", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (
        len(found) == 9
        and all(each["reliable"] for each in found.values())
        and found["dr"]["low"] < 1.5 < found["dr"]["high"]
    )
    assert main(["ope", "run/best", "logs.parquet", "--estimators", "wis"]) == 0
    assert "greedy policy, with gamma 1" in capsys.readouterr().out
    assert main(["ope", "run/best", "logs.parquet", "--estimators", "wsi"]) == 2
