import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, Text

from paceline import check


class Walk(gymnasium.Env):
    """A sound environment, for the tests to spoil one way at a time."""

    observation_space, action_space = Box(-20, 20, (1,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.t = self.np_random.uniform(-1, 1), 0
        return self.observe(), {}

    def step(self, action):
        self.x, self.t = self.x + action - 0.5, self.t + 1
        return self.observe(), 1.0, bool(abs(self.x) > 2), self.t == 10, {}

    def observe(self):
        return np.float32([self.x])


def stepping(change):
    return {"step": lambda self, action: change(*Walk.step(self, action))}


def shared_position():
    position = [0.0]
    return {"x": property(lambda self: position[0], lambda self, value: position.__setitem__(0, value))}


@pytest.mark.parametrize("env", [Walk, "CartPole-v1", "Pendulum-v1", "Blackjack-v1", "Taxi-v4", "Hopper-v5"])
def test_sound_environments_have_no_findings(env):
    found = check(env)
    assert (found.errors, found.warnings) == ([], []) and found.episodes > 0


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"reset": lambda self: Walk.reset(self)}, "errors", "Define reset(self, *, seed"),
        ({"reset": lambda self, seed: Walk.reset(self, seed=seed)[0]}, "errors", "must return (observation, info)"),
        ({"reset": lambda self, seed: Walk.reset(self)}, "errors", "super().reset(seed=seed)"),
        (stepping(lambda o, r, a, b, i: (o, r, a or b, i)), "errors", "reward, terminated, truncated, info"),
        (stepping(lambda o, r, a, b, i: (o, np.nan, a, b, i)), "errors", "reward is NaN"),
        (stepping(lambda o, r, a, b, i: (o, [r, r], a, b, i)), "errors", "not one number"),
        (stepping(lambda o, r, a, b, i: (o, r, int(a), b, i)), "errors", "Return a bool"),
        (stepping(lambda o, r, a, b, i: (o, r, a, b, None)), "errors", "info is a NoneType"),
        (stepping(lambda o, r, a, b, i: (o[None], r, a, b, i)), "errors", "shape (1, 1)"),
        (stepping(lambda o, r, a, b, i: (o + 30, r, a, b, i)), "errors", "leaves the bounds"),
        (stepping(lambda *_: 1 / 0), "errors", "step raised ZeroDivisionError"),
        ({"observation_space": Text(3)}, "errors", "not supported"),
        (shared_position(), "errors", "one copy changes another"),
        (stepping(lambda o, r, a, b, i: (o.astype(float), r, a, b, i)), "warnings", "is float64"),
        (stepping(lambda o, r, a, b, i: (o, r, b, False, i)), "warnings", "set truncated instead"),
        (stepping(lambda o, r, a, b, i: (o.clip(-1, 1), r, False, False, i)), "warnings", "add a time limit"),
        (stepping(lambda o, r, a, b, i: (o, 0, a, b, i)), "warnings", "Every reward was 0"),
        (stepping(lambda o, r, a, b, i: (o, 1e6, a, b, i)), "warnings", "Rewards reach 1e+06"),
        ({"step": lambda self, action: Walk.step(self, 1)}, "warnings", "uses its action"),
        ({"observe": lambda self, kept=np.zeros(1, "f"): kept}, "warnings", "array is reused"),  # noqa: B008
    ],
)
def test_each_usual_mistake_is_found(changes, kind, message):
    found = check(type("Spoiled", (Walk,), changes))
    assert any(message in text for text in getattr(found, kind)) and (kind == "errors" or not found.errors)


def test_state_that_outlives_reset_is_found():
    class Tiring(Walk):
        effort = 0

        def step(self, action):
            self.effort += 1
            return super().step(action / self.effort)

    assert any("outlives reset" in text for text in check(Tiring).warnings)
