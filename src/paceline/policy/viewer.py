"""Makes an agent's views from what its user passes in, one step at a time."""

from functools import cached_property
from typing import Any

import numpy as np

from paceline.data.layout import MisfitError, pack_reward
from paceline.data.masks import MASK
from paceline.data.spaces import Spaces
from paceline.errors import PacelineError

_ADVICE = {MASK: "Pass the environment's mask, with a 1 for each choice that is allowed.", "reward": "Pass one number."}


class Viewer:
    """A mask is obeyed even if the policy was trained with none, so each view comes with the spaces that it is of."""

    def __init__(self, spaces: Spaces, agent: Any = None) -> None:
        """`agent` is the id of the one that it plays in a game."""
        self._spaces, self._observation, known = spaces, spaces.observations.zeros(1), spaces.senses.agents
        if known and agent is not None and agent not in known:
            raise PacelineError(f"This policy knows the agents {known}, not {agent!r}.")
        self._agent = np.array([known.index(agent)]) if agent in known else None
        self._view: Any = None
        self._unit: Any = None

    def reset_episode(self) -> None:
        self._view = None

    def acted(self, unit_action: np.ndarray) -> None:
        self._unit = unit_action

    def see(self, observation: Any, mask: Any, reward: Any) -> tuple[np.ndarray, Spaces]:
        spaces = self._spaces
        try:
            self._observation[0] = spaces.observations.pack(observation)
            view = self._observation if spaces.view.is_raw else self._following(mask, reward)
            kept = view
            if mask is not None and spaces.senses.mask != "info":
                view, spaces = self._also_masked(view, mask), self._masked_spaces
            if (masks := spaces.view.masks) and masks.unusable(view[MASK])[0]:
                raise MisfitError(masks.describe_unusable(view[MASK][0]))
        except MisfitError as error:
            advice = _ADVICE.get(str(error).split()[0], "Pass one observation, as the environment returns it.")
            raise PacelineError(f"The {error}. {advice}") from None
        self._view = kept
        return view, spaces

    def see_episode(self, observations: Any, masks: Any, units: np.ndarray, rewards: Any) -> tuple[np.ndarray, Spaces]:
        if self._spaces.view.is_raw and masks is None:
            return self._spaces.observations.stack(observations), self._spaces
        views = []
        for t, observation in enumerate(observations):
            reward = None if rewards is None or not t else rewards[t - 1]
            view, spaces = self.see(observation, None if masks is None else masks[t], reward)
            views.append(view)
            self.acted(units[t : t + 1])
        return np.concatenate(views), spaces

    @cached_property
    def _masked_spaces(self) -> Spaces:
        return self._spaces if self._spaces.view.masks else self._spaces.sensing(mask="info")

    def _following(self, mask: Any, reward: Any) -> np.ndarray:
        view, senses = self._spaces.view, self._spaces.senses
        masks = view.info_masks.pack(mask)[None] if view.info_masks else None
        if self._view is None:
            return view.first_rows(self._observation, masks, self._agent)
        if reward is None and senses.previous_reward:
            raise PacelineError(
                "This policy reads the last reward. Pass reward=, or call reset_episode() if an episode starts here."
            )
        earned = np.array([pack_reward(reward) if senses.previous_reward else 0.0])
        return view.following_rows(self._view, self._observation, masks, self._unit, earned)

    def _also_masked(self, view: np.ndarray, mask: Any) -> np.ndarray:
        own, masked = self._spaces.view, self._masked_spaces.view
        parts = {"observation": own.layout.fields(view)} if own.is_raw else own.layout.fields(view)
        packed = masked.masks.pack(mask)[None]  # type: ignore[union-attr]
        return masked.layout.from_tree(parts | {MASK: np.where(parts.get(MASK, 1) == 1, packed, parts.get(MASK, 1))})
