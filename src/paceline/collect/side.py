"""One policy's part in a game: it acts for its agents in all copies at once, and records their rows."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from paceline.data.layout import MisfitError
from paceline.data.masks import LATE_MASK, MASK
from paceline.data.recorder import Lanes, Recorder
from paceline.data.roster import DUE, TERMINATED, TRUNCATED
from paceline.data.seeds import stream
from paceline.data.spaces import Spaces
from paceline.envs.copies import Copies
from paceline.errors import PacelineError

# What a side makes of masks in `info`, where a due agent has one or has none.
MaskRule = Literal["required", "optional", "unexpected"]

_LANE = np.dtype([("seated", bool), ("playing", bool), ("due", bool), ("owed", np.float64)], align=True)
_IS_DUE, _IS_TERMINATED, _IS_TRUNCATED = (np.arange(8) & flag > 0 for flag in (DUE, TERMINATED, TRUNCATED))


class Side:
    """Lane `slot * copies + copy` is that of `agents[slot]` in that copy. It is used in games where it is seated.

    A lane is `playing` from its first observation to its last, and `owed` the reward given since it moved.
    """

    def __init__(
        self,
        name: str,
        actor: Any,
        spaces: Spaces,
        agents: Sequence[int],
        copies: Copies,
        masks: MaskRule,
        *,
        watched: bool,
        needs: Any = None,
    ) -> None:
        """It keeps rows if it is `watched`, or for an algorithm with these `needs`."""
        self._stamped = watched or bool(needs and needs.joint)  # Whether rows say when in the game they were.
        self.name, self.actor, self.spaces, self._copies, self.mask_rule = name, actor, spaces, copies, masks
        self.needs = needs
        self._roster, self.agents = copies.spaces.roster, np.zeros(0, np.int64)
        self.recorder = Recorder(spaces, 0, keep_rows=watched or needs is not None, keep_raw=watched)
        self._state, self._copy_streams = np.zeros(0, _LANE), [0] * copies.count
        self._take_on(agents)

    def take_on(self, agents: Sequence[int]) -> None:
        """Adds lanes for any of these that it has none for."""
        if new := [agent for agent in agents if agent not in self.agents]:
            self._take_on(new)
            self.actor.widen(self._streams())

    def seed(self, copy_streams: list[int]) -> None:
        self._copy_streams = copy_streams
        self.actor.seed(self._streams())

    def sit(self, copy: int, policies: Sequence[str]) -> None:
        """A new game starts in `copy`, with these policies by agent."""
        self._seated[:, copy] = [policies[agent] == self.name for agent in self.agents.tolist()]
        self._playing[:, copy] = self._due[:, copy] = False

    def act(self, copies: Lanes, actions: np.ndarray) -> None:
        """Writes the moves that are due in `copies` into every copy's `actions`."""
        if not len(lanes := self._lanes[:, copies][self._due[:, copies]]):
            return
        row = self.recorder.open
        if (masks := self.spaces.view.masks) and (unusable := masks.unusable(row["view"][MASK][lanes])).any():
            lane = lanes[unusable.argmax()]
            raise self._blame(lane, masks.describe_unusable(row["view"][MASK][lane]))
        action, unit_action, log_prob = self.actor.act(row, lanes)
        self.recorder.acted(lanes, action, unit_action, log_prob)
        actions[f"action {self._kind}"][self._copy_of[lanes], self._place_of[lanes]] = action

    def observed(
        self, copies: Lanes, records: np.ndarray, flags: np.ndarray, game: Mapping[str, np.ndarray], steps: Any
    ) -> None:
        """`copies` took these `steps`, or with None were reset. `game` has every copy's episode and its length."""
        lanes, row = self._lanes[:, copies], self.recorder.open
        if steps is not None:
            self._owed[:, copies] += records["reward"].T[self.agents]
            if self._stamped:
                row["step"][lanes] = np.where(self._due[:, copies], steps, row["step"][lanes])
        flags = flags.T[self.agents] * self._seated[:, copies]
        self._due[:, copies], (slots, at) = flags & DUE, flags.nonzero()
        if not len(slots):
            return
        lanes, flags = lanes[slots, at], flags[slots, at]
        due, playing, owed = _IS_DUE[flags], self._state["playing"][lanes], self._state["owed"]
        seen = records[f"observation {self._kind}"][at, self._place_of[lanes]]
        masks = self._masks(records, at, slots, lanes, due)
        states = records["state"][at] if self.spaces.team.state_width else None

        if (closing := _where(playing)) is not None:
            own, ended = lanes[closing], flags[closing]
            if self._stamped:
                row["closed"][own] = steps[at[closing]]
            if states is not None:
                row["next_state"][own] = states[closing]
            terminated, truncated = _IS_TERMINATED[ended].tolist(), _IS_TRUNCATED[ended].tolist()
            self.recorder.observed(own, owed[own], seen[closing], terminated, truncated, _at(masks, closing))
        if (starting := _where(due > (playing & (flags == DUE)))) is not None:
            own = lanes[starting]
            for lane in own.tolist():
                self.actor.reset_episode(lane)
            self.recorder.started(own, seen[starting], _at(masks, starting), _at(self._ids, slots[starting]))
            row["game"][own] = game["episode"][self._copy_of[own]]
        self._state["playing"][lanes], owed[lanes] = due, 0
        if self._stamped:
            row["turn"][lanes] = game["t"][self._copy_of[lanes]]
        if states is not None:
            row["state"][lanes] = states

    def joining(self) -> np.ndarray:
        """The open rows of agents that have yet to make their first move."""
        return self.recorder.open_rows(np.flatnonzero(self._state["due"] & (self.recorder.open["t"] == 0)))

    def state(self) -> tuple:
        return self._state.copy(), self.recorder.state(), self.actor.state()

    def restore(self, state: tuple) -> None:
        self._state[:] = state[0]
        self.recorder.restore(state[1])
        self.actor.restore(state[2])

    def _take_on(self, new: Sequence[int]) -> None:
        roster, agents = self._roster, np.concatenate([self.agents, new])
        self._kind, self._ids = roster.kind_played_by(self.name, agents.tolist()), self._ids_of(agents)
        self.agents, self._place_of = agents, roster.place_of[agents].repeat(self._copies.count)
        self._lanes = np.arange(len(agents) * self._copies.count).reshape(len(agents), -1)
        self._state = np.concatenate([self._state, np.zeros(self._lanes.size - len(self._state), _LANE)])
        grid, self._copy_of = self._state.reshape(self._lanes.shape), self._lanes.ravel() % self._copies.count
        self._seated, self._playing, self._due, self._owed = (grid[name] for name in _LANE.names or ())
        self.recorder.widen(self._lanes.size)

    def _ids_of(self, agents: np.ndarray) -> np.ndarray | None:
        if not (known := self.spaces.senses.agents):
            return None
        if unknown := [agent for agent in agents if self._roster.agents[agent] not in known]:
            raise PacelineError(
                f"The policy {self.name!r} knows the agents {known}, not {self._roster.names(unknown)}."
            )
        return np.array([known.index(self._roster.agents[agent]) for agent in agents])

    def _streams(self) -> list[int]:
        return [stream(bits, self.name, agent) for agent in self.agents.tolist() for bits in self._copy_streams]

    def _masks(self, records: np.ndarray, at: Any, slots: Any, lanes: Any, due: Any) -> np.ndarray | None:
        """Those from `info`, if the policy reads them. With none, all is allowed."""
        reads = self.spaces.view.info_masks is not None
        if not (reads or (self.mask_rule == "unexpected" and self._roster.info_masks[self._kind])):
            return None
        given = records["has_mask"][at, self.agents[slots]]
        if self.mask_rule != "optional" and (wrong := due & (given != reads)).any():
            missing = f"{MASK} is missing, and its policy does not act without one"
            raise self._blame(lanes[wrong.argmax()], missing if reads else LATE_MASK)
        return np.where(given[:, None], records[f"mask {self._kind}"][at, self._place_of[lanes]], 1) if reads else None

    def _blame(self, lane: Any, cause: str) -> Exception:
        slot, copy = divmod(int(lane), self._copies.count)
        error = MisfitError(f"agent {self._roster.agents[self.agents[slot]]!r}'s {cause}")
        return self._copies.locate(error, copy, "after step {}")


def _where(chosen: np.ndarray) -> slice | np.ndarray | None:
    """An index, which is usually of all or none."""
    count = np.count_nonzero(chosen)
    return None if not count else slice(None) if count == len(chosen) else chosen


def _at(values: np.ndarray | None, index: Any) -> np.ndarray | None:
    return None if values is None else values[index]
