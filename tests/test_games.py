"""What games give, as rows, episodes and statistics."""

import runpy
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pettingzoo
import pytest
from games import Always, Brawl, Keeper, Listed, Race, Shifts, Turns, Wanderer, at
from gymnasium.spaces import Discrete, Text
from toys import LINE, SMALL, Counter

from paceline import Batch, Callback, Collector, PacelineError, Trainer, check, evaluate


def rows(batch, agent, *columns):
    (own,) = (each for each in batch.policies.values() if agent in each["agent"])
    return [
        own[column][own["agent"] == agent].squeeze(-1 if own[column].ndim > 1 else ()).tolist() for column in columns
    ]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("truncates", [False, True])
def test_m1_a_turn_carries_all_reward_until_the_same_agents_next_one(workers, truncates):
    with Collector(partial(Turns, truncates=truncates), Always(), workers=workers) as collector:
        result = collector.collect(episodes=1)
    columns = "observation", "reward", "next_observation", "truncated" if truncates else "terminated", "step"
    assert rows(result.batch, "a", *columns) == [[100, 102], [2, 1], [102, 103], [False, True], [0, 2]]
    assert rows(result.batch, "b", *columns) == [[201], [-1], [203], [True], [1]]
    assert not result.batch["terminated" if truncates else "truncated"].any()
    (episode,) = result.episodes
    assert (len(episode), episode.returns, episode.truncated) == (3, {"a": 3, "b": -1}, truncates)
    assert episode.agents["a"].rewards.tolist() == [2, 1] and episode.agents["b"].infos == [{"t": 1}, {"t": 3}]
    with pytest.raises(AttributeError, match=r"episode.agents\[id\].rewards"):
        episode.rewards  # noqa: B018


def test_m1_a_move_whose_outcome_comes_in_the_next_batch_is_in_that_one():
    collector = Collector(Turns, Always())
    first, second = (collector.collect(steps=steps).batch for steps in (2, 1))
    assert (first.env_steps, first["agent"].tolist(), first["reward"].tolist()) == (2, ["a"], [2])
    assert sorted(zip(second["agent"], second["reward"], second["step"], strict=True)) == [("a", 1, 0), ("b", -1, 0)]


def test_reward_before_an_agents_first_move_is_in_its_return_and_in_no_row():
    result = Collector(partial(Turns, [("a", {"b": 5}), ("b", {"b": 1})]), Always()).collect(episodes=1)
    assert result.stats.agent_returns == {"a": (0,), "b": (6,)} and rows(result.batch, "b", "reward") == [[1]]


@pytest.mark.parametrize("steps", [(5,), (2, 3), (1, 1, 1, 1, 1)])
def test_m2_an_agent_that_has_left_gets_no_action(steps):
    collector = Collector(game := Shifts(), Always())
    results = [collector.collect(steps=count) for count in steps]
    batch, stats = Batch.concat(result.batch for result in results), results[-1].stats
    assert (batch.env_steps, batch.agent_steps) == (5, 7)
    assert (stats.agent_returns, stats.returns, stats.lengths) == ({"a": (2,), "b": (5,)}, (7,), (5,))
    assert game.sent == [["a", "b"]] * 2 + [["b"]] * 3
    assert rows(batch, "a", "terminated") == [[False, True]]


def test_m3_a_late_agent_starts_afresh_and_an_absent_one_has_no_rows_or_return():
    class Counting:
        def reset_episode(self):
            self.moves = 0

        def act(self, observation):
            self.moves += 1
            return int(self.moves == 1)

    game = partial(Shifts, {"a": (0, 4), "b": (2, 4), "c": (9, 9)})
    result = Collector(game, dict.fromkeys("abc", Counting())).collect(episodes=2)
    assert result.batch.agent_steps == 12 and result.batch.policies.keys() == {"a", "b"}
    assert rows(result.batch, "b", "t", "action", "step") == [[0, 1, 0, 1], [1, 0, 1, 0], [2, 3, 6, 7]]
    assert result.stats.agent_returns == result.stats.policy_returns == {"a": (4, 4), "b": (2, 2)}


def test_the_dict_convention_with_waiting_leaving_and_coming_back():
    script = [
        {"a": 1, "b": 10},
        ({"b": 11}, {"a": 1, "b": 1}, {}, {}),
        ({}, {"a": 2, "b": 2}, {"b": True}, {}),  # Nobody is due, and b has no final observation.
        ({"a": 2, "b": 20}, {"a": 4}, {}, {}),
        ({"a": 3}, {"b": 8}, {}, {"__all__": True}),
    ]
    result = Collector(partial(Listed, script), Always()).collect(episodes=1)
    columns = "observation", "reward", "next_observation", "terminated", "truncated", "t"
    assert rows(result.batch, "a", *columns) == [[1, 2], [7, 0], [2, 3], [0, 0], [0, 1], [0, 1]]
    assert rows(result.batch, "b", *columns) == [[10, 11, 20], [1, 2, 8], [11, 11, 20], [0, 1, 0], [0, 0, 1], [0, 1, 0]]
    (episode,) = result.episodes
    assert [stay.rewards.tolist() for stay in episode.stays["b"]] == [[1, 2], [8]]
    assert (episode.returns, len(episode), episode.truncated) == ({"a": 7, "b": 11}, 4, True)


@pytest.mark.parametrize("mode", ["truncate_episodes", "complete_episodes"])
@pytest.mark.parametrize("masks", ["info", "observation"])
def test_rows_equal_a_plain_loop_over_the_games_own_outputs(mode, masks):
    games = []

    class Logged(Brawl):
        def reset(self, **options):
            self.open, result = {}, super().reset(**options)
            self.seen = result[0]
            return result

        def step(self, actions):
            self.open |= {agent: [self.seen[agent], action, 0.0] for agent, action in actions.items()}
            observations, rewards, terminated, truncated, _ = result = super().step(actions)
            self.seen = self.seen | observations
            for agent, row in list(self.open.items()):
                row[2] += rewards[agent]
                own = terminated[agent] or truncated[agent]
                ends = terminated[agent] if own else terminated["__all__"]
                if (over := own or terminated["__all__"] or truncated["__all__"]) or agent in observations:
                    first, last = (each["seen"] if masks != "info" else each for each in (row[0], self.seen[agent]))
                    self.rows.append((agent, first[0], *self.open.pop(agent)[1:], last[0], ends, over and not ends))
            return result

    def make():
        games.append(Logged(masks))
        games[-1].rows = []
        return games[-1]

    players, mapping = {"one": "random", "two": Wanderer()}, {"a": "one", "b": "two", "c": "one"}
    collector = Collector(make, players, policy_for=mapping, envs=3, batch_mode=mode)
    batch, found = Batch.concat(collector.collect(steps=20).batch for _ in range(20)), [[], [], []]
    for own in batch.policies.values():
        first, last = (own[key]["seen"] if masks != "info" else own[key] for key in ("observation", "next_observation"))
        columns = (
            own["agent"],
            first[:, 0],
            own["action"],
            own["reward"],
            last[:, 0],
            own["terminated"],
            own["truncated"],
        )
        for copy, *row in zip(own["env"], *columns, strict=True):
            found[copy].append(tuple(row))
    for game, own in zip(games, found, strict=True):
        assert len(own) > 100 and sorted(own, key=lambda row: row[0]) == sorted(game.rows, key=lambda row: row[0])


def test_hooks_see_each_game_as_it_stood_at_that_step():
    class Watcher(Callback):
        seen = []  # noqa: RUF012

        def on_episode_step(self, episode):
            self.seen.append(
                (len(episode), {agent: len(own) for agent, own in episode.agents.items()}, episode.returns["a"])
            )

        def on_episode_end(self, episode):
            episode.agents["b"].log("moves", len(episode.agents["b"]))

    stats = evaluate(Always(), Turns, 1, callbacks=Watcher())
    assert Watcher.seen == [(1, {}, 0), (2, {"a": 1}, 2), (3, {"a": 2, "b": 1}, 3)]
    assert stats.metrics["moves"].mean == 1


def test_reward_metric_is_applied_to_each_episode_before_any_summary():
    pays = iter([{"a": 1, "b": 5}, {"a": 7, "b": 3}])
    make = lambda: Shifts({"a": (0, 1), "b": (0, 1)}, next(pays))  # noqa: E731
    stats = evaluate(Always(), make, 2, envs=2, reward_metric=lambda returns: returns.min(axis=1))
    assert (stats.returns, stats.return_mean, stats.return_std) == ((1, 3), 2, 1)  # The lesser mean would be 4.
    assert stats.agent_returns == {"a": (1, 7), "b": (5, 3)} and stats.policy_returns == {"default": (6, 10)}
    assert stats.scalars()["agent_returns/a"] == 4


@pytest.mark.parametrize(("metric", "expected"), [("sum", 7), ("mean", 3.5), ("min", 2), ("max", 5)])
def test_named_metrics_leave_out_an_absent_agent(metric, expected):
    game = partial(Shifts, {"a": (0, 2), "b": (0, 5), "c": (9, 9)})
    assert evaluate(Always(), game, 1, reward_metric=metric).returns == (expected,)


@pytest.mark.parametrize("metric", [np.sum, lambda returns: returns, lambda returns: returns[:, 0] * np.nan, "total"])
def test_a_wrong_reward_metric_is_refused(metric):
    with pytest.raises(PacelineError, match=r"one (finite )?number an episode"):
        evaluate(Always(), Shifts, 2, reward_metric=metric)


def test_seats_are_swapped_against_an_opponent():
    # Adding 2 against adding 1 reaches 5 with the third move from the first seat, and the fourth from the second.
    stats = evaluate(Always(1), partial(Race, 5), 6, envs=3, opponent=Always(0))
    match = stats.matches["opponent"]
    assert (match.wins, match.seats["a"].games, match.seats["b"].games, stats.return_mean) == (6, 3, 3, 1)
    match = evaluate(Always(1), partial(Race, 4), 4, opponent=Always(1)).matches["opponent"]
    assert (match.seats["a"].loss_rate, match.seats["b"].win_rate, match.win_rate) == (1, 1, 0.5)
    own_first = evaluate(Always(1), partial(Race, 5), 2, opponent=Always(0), reward_metric=lambda each: each[:, 0])
    assert own_first.returns == (1, 1)


def test_agents_of_one_policy_act_in_one_call_for_all_copies(monkeypatch):
    from paceline.policy.acting import PolicyActor

    calls, act = [], PolicyActor.act
    monkeypatch.setattr(
        PolicyActor, "act", lambda self, rows, lanes: calls.append(len(lanes)) or act(self, rows, lanes)
    )
    Collector(Shifts, "random", envs=4).collect(steps=20)
    assert calls == [8, 8, 4, 4, 4]


def test_whole_number_ids_stay_numbers():
    result = Collector(partial(Shifts, {0: (0, 1), 1: (0, 2)}), {0: Always(), 1: Always()}).collect(episodes=1)
    assert result.stats.agent_returns == {0: (1,), 1: (2,)} and result.batch.policies["1"]["agent"].tolist() == [1, 1]


def test_an_endless_game_is_cut_for_every_agent(monkeypatch, caplog):
    monkeypatch.setattr("paceline.collect.sampler.LONGEST_EPISODE", 2)
    result = Collector(Turns, Always()).collect(episodes=1)
    assert result.batch["truncated"].tolist() == [True, True] and "cut as truncated" in caplog.text


ONE = ({"a": 1}, {}, {}, {})


@pytest.mark.parametrize(
    ("game", "message"),
    [
        (
            partial(Listed, [{"a": 0}, ({"z": 1}, {}, {}, {})]),
            "copy 0, at step 1: the agent 'z' is not among its possible",
        ),
        (partial(Listed, [{"a": 0}, ONE, ({"a": np.nan}, {}, {}, {})]), r"step 2: agent 'a''s observation\[0\] is NaN"),
        (partial(Listed, [{"a": 0}, ({"a": 1}, {"b": np.inf}, {}, {})]), "agent 'b''s reward is infinite"),
        (partial(Listed, [{"a": 0}, ({"a": 1}, 1.0, {}, {})]), "each a dict by agent"),
        (partial(Listed, [{"a": 0}], agents=[("a", 1)]), "id must be text or a whole number"),
        (partial(Shifts, spaces={"b": Text(3)}), "The agent 'b': The action space Text"),
        ("classic/conect_four-v3", "Did you mean 'classic/connect_four-v3'"),
    ],
)
def test_a_games_mistakes_are_named(game, message):
    with pytest.raises(PacelineError, match=message):
        evaluate(Always(), game, 1)


@pytest.mark.parametrize(
    ("players", "options", "message"),
    [
        ({"a": Always(), "x": Always()}, {}, "No policy plays 'b'.* The policies are 'a', 'x'"),
        ({"x": Always()}, {"policy_for": {"a": "x"}.__getitem__}, "No policy plays 'b'"),
        ({"x": Always(), "y": Always()}, {"policy_for": lambda _: "z"}, "unknown policy 'z' for 'a', 'b'.*'x', 'y'"),
        ({"x": Always()}, {"policy_for": {"a": "x", "b": "x", "c": "x"}}, "'c', which is not an agent"),
        ({"x": Always()}, {"policy_for": lambda agent, episode: "x"}, "an agent's id alone"),
        ({"../x": Always()}, {}, "as for a file"),
        ({"a": Always(), "A": Always()}, {}, "another letter case"),
        ({"a": Always(), "b": Always(7)}, {}, "In copy 0, the action holds 7.*Fix Always.act"),
    ],
)
def test_m5_a_wrong_cast_is_refused_by_name(players, options, message):
    with pytest.raises(PacelineError, match=message):
        evaluate(players, Shifts, 1, **options)


def test_agents_with_different_spaces_on_one_policy_are_named():
    game = partial(Shifts, {"a": (0, 1), "b": (0, 1), "c": (0, 1)}, spaces={"b": Discrete(3)})
    with pytest.raises(PacelineError, match=r"'a', 'c': Spaces\(.*Discrete\(2\)\); 'b': Spaces\(.*Discrete\(3\)\)"):
        Trainer(SMALL["ppo"], game)
    assert evaluate("random", game, 1).returns == (3,)


@pytest.mark.parametrize("options", [{"policy_for": "agent"}, {"reward_metric": "min"}, {"self_play": True}])
def test_a_single_agents_environment_refuses_the_options_of_games(options):
    with pytest.raises(PacelineError, match=f"{next(iter(options))} is for a game"):
        Trainer(SMALL["ppo"], Counter, **options)


def test_a_single_environment_that_has_agents_of_its_own_is_no_game():
    env = Counter()
    env.agents = env.possible_agents = ["guard", "dog"]
    assert evaluate(Always(), env, 1).returns == (3,)


def test_the_dict_convention_on_a_gymnasium_subclass_and_copies_that_differ():
    class MultiAgentEnv(gymnasium.Env):
        def __init__(self, agents="ab"):
            self.agents, self.observation_space, self.action_space = list(agents), LINE, Discrete(2)

        def reset(self, *, seed=None, options=None):
            return {agent: at(0) for agent in self.agents}, {}

        def step(self, actions):
            return {}, dict.fromkeys(actions, 1), {"__all__": True}, {}, {}

    assert evaluate(Always(), MultiAgentEnv(), 1).returns == (2,)
    agents = iter(["ab", "xy"])
    with pytest.raises(PacelineError, match="has the agents 'a', 'b', but copy 1 has 'x', 'y'"):
        evaluate(Always(), lambda: MultiAgentEnv(next(agents)), 2, envs=2)
    with pytest.raises(PacelineError, match="would all be one object"):
        evaluate(Always(), MultiAgentEnv(), 2, envs=2)


def test_a_game_that_the_script_registered_runs_on_workers():
    pettingzoo.register("parallel", "mine/shifts-v0", partial(Shifts, {"a": (0, 3)}))
    assert evaluate(Always(), "mine/shifts-v0", 2, workers=1).returns == (3, 3)
    limited = Collector("mine/shifts-v0", Always(), env_kwargs={"max_episode_steps": 2}).collect(episodes=1)
    assert limited.batch["truncated"].tolist() == [False, True]


def test_connect_fours_loser_learns_of_the_loss():
    pytest.importorskip("pygame")
    result = Collector("classic/connect_four-v3", {"player_0": Always(0), "player_1": Always(1)}).collect(episodes=1)
    assert rows(result.batch, "player_0", "reward", "terminated") == [[0, 0, 0, 1], [0, 0, 0, 1]]
    assert rows(result.batch, "player_1", "reward", "terminated") == [[0, 0, -1], [0, 0, 1]]


def test_open_spiels_games_are_whole_seeded_and_paid_once():
    pytest.importorskip("pyspiel")
    # Both bet, so the higher card wins 2.
    stats = [evaluate(Always(1), "openspiel/kuhn_poker", 40, reward_metric="max") for _ in range(2)]
    assert stats[0] == stats[1] and set(stats[0].returns) == {2} and set(stats[0].lengths) == {2}
    assert set(stats[0].agent_returns["player_0"]) == {-2, 2}
    # Two rounds of the prisoner's dilemma, which pays each 5 for cooperating.
    name, kwargs = "openspiel/repeated_game", {"stage_game": {"name": "matrix_pd"}, "num_repetitions": 2}
    assert evaluate(Always(0), name, 1, env_kwargs=kwargs).agent_returns == {"player_0": (10,), "player_1": (10,)}
    assert evaluate("random", "openspiel/tic_tac_toe", 20, opponent="random").matches["random"].games == 20


def test_check_plays_games(monkeypatch):
    monkeypatch.setattr("paceline.envs.check._STEPS", 200)

    class Unseeded(Brawl):
        def reset(self, *, seed=None, options=None):
            return super().reset()

    for masks in ("info", "observation"):
        found = check(partial(Brawl, masks))
        assert not found.errors and not found.warnings and found.episodes
    assert "same seed and actions differ" in check(Unseeded).errors[0]


def test_the_hierarchy_example_learns_at_two_rates():
    example, keeper = runpy.run_path(str(Path(__file__).parent.parent / "examples/hierarchy.py")), Keeper()
    assert example["train"](callbacks=keeper, loggers=[]).evaluation.return_mean == 4
    assert all(len(game.agents["manager"]) == len(game.stays["walker"]) == 4 for game in keeper.episodes)
