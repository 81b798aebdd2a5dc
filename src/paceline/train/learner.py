"""Learning inside a loop that the user owns."""

import time
from typing import Any

import numpy as np
from gymnasium import Space

from paceline.algorithms.base import Algorithm
from paceline.algorithms.registry import require_algorithm
from paceline.data.layout import MisfitError, pack_reward
from paceline.data.masks import MASK
from paceline.data.recorder import Recorder
from paceline.data.report import Report
from paceline.data.seeds import stream
from paceline.data.spaces import Spaces
from paceline.data.stats import Stats
from paceline.errors import PacelineError, name_of
from paceline.policy.agent import Agent
from paceline.settings import checked
from paceline.train.learning import Learning

_LANE = slice(None)


class Learner:
    """Call `act` and `observe` in turn. It learns after every `rollout` steps.

    With `action_masks`, both take the mask that came with their observation. One inside the observation needs nothing.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        observation_space: Space,
        action_space: Space,
        seed: int = 0,
        *,
        action_masks: bool = False,
    ) -> None:
        require_algorithm(algorithm)
        senses = algorithm.needs.senses.located(observation_space, in_info=checked("action_masks", action_masks, bool))
        if senses.preprocess.wrapper:
            raise PacelineError(
                f"A Learner does not step your environment, so it cannot apply {senses.preprocess.wrapper}."
            )
        self._seed, self._spaces = (
            checked("seed", seed, int, at_least=0),
            Spaces(observation_space, action_space, senses),
        )
        if algorithm.needs.logged:
            raise PacelineError(f"{name_of(algorithm)} learns from logs. Use Trainer with data=.")
        self._learning = Learning(algorithm, self._spaces, 1, self._seed)
        self._learning.actor.seed([stream(self._seed, "train act", 0)])
        self._recorder, self._observation = (
            Recorder(self._spaces, 1, keep_raw=False),
            self._spaces.observations.zeros(1),
        )
        self._in_episode = self._acted = False
        self._steps, self._started = 0, time.perf_counter()

    @property
    def agent(self) -> Agent:
        """A snapshot of the policy as it is now."""
        return self._learning.agent({})

    def act(self, observation: Any, action_mask: Any = None) -> Any:
        """An exploring action. An observation other than the one last observed starts a new episode."""
        if self._acted:
            raise PacelineError("act was called twice. Call observe after each action, or reset_episode to drop it.")
        mask = self._read(observation, 0, action_mask)[1]
        actor, recorder, masks = self._learning.actor, self._recorder, self._spaces.view.masks
        if not (self._in_episode and np.array_equal(self._observation, recorder.open["observation"])):
            actor.reset_episode(0)
            recorder.started(0, self._observation[0], mask)
        elif mask is not None:
            recorder.open["view"][MASK] = mask
        if masks and masks.unusable(given := recorder.open["view"][MASK])[0]:
            raise self._mistake(masks.describe_unusable(given[0]))
        action, unit_action, log_prob = actor.act(recorder.open, _LANE)
        recorder.acted(_LANE, action, unit_action, log_prob)
        self._in_episode = self._acted = True
        return self._spaces.actions.unpack(action[0])

    def observe(
        self, reward: float, observation: Any, terminated: bool, truncated: bool, action_mask: Any = None
    ) -> Report | None:
        """What the last action led to. Gives a report if this step completed a round."""
        if not self._acted:
            raise PacelineError("observe needs an action to follow. Call act first.")
        if action_mask is None and (terminated or truncated) and self._spaces.view.info_masks:
            action_mask = np.ones(self._spaces.view.info_masks.size)
        (reward, mask), flags = self._read(observation, reward, action_mask), ([bool(terminated)], [bool(truncated)])
        masks = None if mask is None else mask[None]
        self._in_episode = not self._recorder.observed(_LANE, reward, self._observation, *flags, masks)
        self._acted, self._steps = False, self._steps + 1
        if self._steps % self._learning.round_steps:
            return None
        rows, returns, lengths = self._recorder.take()
        self._learning.learn(rows)
        while self._learning.owed:
            self._learning.learn_more()
        losses, seconds = self._learning.losses, time.perf_counter() - self._started
        return Report(self._steps, self._learning.updates, seconds, Stats.of(len(rows), returns, lengths), losses)

    def reset_episode(self) -> None:
        """Gives up the episode in progress, if any. Its steps are learned from as if it had been truncated."""
        self._in_episode = self._acted = False

    def _read(self, observation: Any, reward: Any, mask: Any) -> tuple[float, Any]:
        masks = self._spaces.view.info_masks
        if mask is not None and not masks:
            raise PacelineError(
                "This learner takes no action_mask beside its observation. Make it with action_masks=True."
            )
        try:
            self._observation[0] = self._spaces.observations.pack(observation)
            return pack_reward(reward), masks.pack(mask) if masks else None
        except MisfitError as error:
            raise self._mistake(error) from None

    def _mistake(self, cause: Any) -> PacelineError:
        return PacelineError(f"At step {self._steps + 1}, the {cause}. Nothing was recorded.")
