"""The preprocessors that change how an environment steps."""

from copy import deepcopy
from typing import Any

import gymnasium
import numpy as np

from paceline.data.actions import Actions
from paceline.data.layout import pack_reward
from paceline.data.masks import Masks, mask_in
from paceline.data.preprocess import ActionRepeat, AtariFrames
from paceline.data.view import Senses
from paceline.errors import PacelineError


def wrap(env: gymnasium.Env, senses: Senses) -> gymnasium.Env:
    """An environment that already has the wrapper is left as it is."""
    if (settings := senses.preprocess.wrapper) is None or _has(env, settings):
        return env
    return Atari(env, settings) if isinstance(settings, AtariFrames) else Repeating(env, settings, bool(senses.mask))


def _has(env: Any, settings: ActionRepeat | AtariFrames) -> bool:
    if isinstance(env, Repeating | Atari) and env.settings == settings:
        return True
    return isinstance(env, gymnasium.Wrapper) and _has(env.env, settings)


class Repeating(gymnasium.Wrapper):
    def __init__(self, env: gymnasium.Env, settings: ActionRepeat, masked: bool) -> None:
        super().__init__(env)
        self.settings, self._actions = settings, Actions(env.action_space)
        self._masks = Masks(self._actions) if masked and self._actions.has_choices else None

    def step(self, action: Any) -> Any:
        total = 0.0
        for _ in range(self.settings.times):
            # An environment may write into the action that it is given.
            observation, reward, terminated, truncated, info = self.env.step(deepcopy(action))
            total += pack_reward(reward)
            if terminated or truncated or not self._allows(action, observation, info):
                break
        return observation, total, terminated, truncated, info

    def _allows(self, action: Any, observation: Any, info: Any) -> bool:
        """Repeating stops where a mask comes to forbid the action."""
        if not self._masks or (mask := mask_in(observation, info)) is None:
            return True
        unit = self._actions.fields(self._actions.to_unit(self._actions.stack([action])))
        return bool(self._masks.allows(self._masks.pack(mask)[None], unit)[0])


class Atari(gymnasium.Wrapper):
    """Losing a life does not end an episode, so returns are whole games' scores."""

    def __init__(self, env: gymnasium.Env, settings: AtariFrames) -> None:
        super().__init__(env)
        game: Any = env.unwrapped
        if not hasattr(game, "ale"):
            raise PacelineError(f"{settings} is for ALE's games, such as ALE/Pong-v5, not {type(game).__name__}.")
        if game._frameskip != 1:
            raise PacelineError(f"{settings} repeats actions, and so does this game. Make it with frameskip=1.")
        self.settings, self._fires = settings, game.get_action_meanings()[1] == "FIRE"

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        observation, info = self.env.reset(seed=seed, options=options)
        noops = self.np_random.integers(1, self.settings.noops + 1) if self.settings.noops else 0
        for action in [0] * noops + [1] * self._fires * self.settings.times:
            observation, _, terminated, truncated, info = self.env.step(action)
            if terminated or truncated:
                return self.env.reset(options=options)
        return observation, info

    def step(self, action: Any) -> Any:
        total, frames = 0.0, []
        for _ in range(self.settings.times):
            observation, reward, terminated, truncated, info = self.env.step(action)
            total += float(reward)
            frames.append(observation)
            if terminated or truncated:
                break
        # Some games draw a sprite in every other frame only.
        return np.maximum(*frames[-2:]) if len(frames) > 1 else observation, total, terminated, truncated, info
