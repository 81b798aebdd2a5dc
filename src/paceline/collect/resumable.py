"""A training sampler that can be stopped at any moment and taken up again exactly."""

from collections.abc import Collection
from typing import Any

from paceline.collect.sampler import BatchMode, Sample, Sampler
from paceline.collect.table import Table
from paceline.data.seeds import streams
from paceline.envs.copies import Copies
from paceline.envs.group import Info
from paceline.envs.replaying import replay
from paceline.errors import PacelineError, log
from paceline.policy.acting import PolicyActor

Infos = list[list[Info] | None]  # Of each copy's episode in progress, or None where that was cut.


class ResumableSampler:
    """Environments cannot be stored, so episodes in progress are played again from their generator and actions."""

    def __init__(
        self, copies: Copies, actor: PolicyActor | Table, batch_mode: BatchMode, seed: int, **options: Any
    ) -> None:
        """`copies` are already seeded, since their first resets may have been needed."""
        self.copies, self._seed = copies, seed
        self.sampler = Sampler(copies, actor, batch_mode, **options)
        self.actor: Any = actor
        actor.seed(streams(seed, "train act", (), copies.count, copies.offset))
        self._behind = False  # Whether the environments are out of line with the books.

    def mark(self) -> tuple:
        """The point between two rounds, for `rewind`."""
        if self._behind:
            _saying(*self._catch_up(self.copies.history.state()))
        return self.copies.history.mark(), self._own_state()

    def sample(self, steps: int) -> Sample:
        return self.sampler.sample(steps)

    def rewind(self, mark: tuple) -> None:
        self.copies.history.rewind(mark[0])
        self._restore_own(mark[1])

    def state(self) -> dict[str, Any]:
        return {"copies": self.copies.history.state(), "sampler": self._own_state()}

    def restore(self, state: dict[str, Any], lost: Collection[int]) -> Infos:
        """Gives the infos of the episodes in progress. Those of the lanes in `lost` are cut."""
        if "afresh" in state:
            self.start_over(**state["afresh"])
            return all_cut(state["afresh"]["taken"])
        if "copies" not in state:
            raise PacelineError(f"The run had a compiled environment, and {self.copies.source.name} is not one.")
        return _saying(*self.restore_quietly(state, lost))

    def restore_quietly(self, state: dict[str, Any], lost: Collection[int]) -> tuple[Infos, str | None]:
        """Gives also what the user should be told."""
        self._restore_own(state["sampler"])
        return self._catch_up(state["copies"], lost)

    def start_over(self, taken: list[int], calls: list[tuple[str, tuple]], begun: int) -> None:
        """Goes on with new episodes and random streams, from where nothing else is known."""
        self.copies.start_over(taken, calls)
        self.sampler.start_over(self._seed, "train", *filter(None, [sum(taken)]), begun=begun)
        if isinstance(self.actor, Table):
            self.actor.skip_to(sum(taken))

    def abandon(self, lanes: Collection[int]) -> None:
        self.sampler.abandon(lanes)

    def call(self, method: str, args: tuple) -> list[Any]:
        self.mark()
        return self.copies.call(method, args)

    def _catch_up(self, history: dict[str, Any], lost: Collection[int] = ()) -> tuple[Infos, str | None]:
        rows, warning = self.sampler.recorder.open, None
        infos = replay(self.copies, history, rows["observation"], rows["return"])
        self._behind = False
        if cut := [lane for lane, each in enumerate(infos) if each is None or lane in lost]:
            cause = "episode.user held more than plain data" if lost else "a replay differed, or would be too long"
            cause = "a vector environment cannot be replayed" if self.copies.lockstep else cause
            warning = (
                f"{len(cut)} of {len(infos)} environment copies could not be brought back exactly ({cause}). "
                "Any episode in progress there was cut as truncated, and the run will differ from an unbroken one."
            )
        elif self.copies.source.is_atari and any(start.generator for start in self.copies.history.starts):
            warning = (
                "ALE keeps state across episodes that is not restored, so the run may differ from an unbroken one."
            )
        self.sampler.abandon(cut)
        return infos, warning

    def _own_state(self) -> tuple:
        return self.sampler.recorder.state(), self.actor.state(), self.sampler.between_episodes.copy()

    def _restore_own(self, state: tuple) -> None:
        self.sampler.recorder.restore(state[0])
        self.actor.restore(state[1])
        self.sampler.between_episodes, self._behind = state[2], True


def all_cut(taken: list[int]) -> Infos:
    if any(taken):
        log.warning(
            "The checkpoint has no episodes in progress, since its samplers were running ahead or one was lost. "
            "They were cut as truncated."
        )
    return [None] * len(taken)


def _saying(infos: Infos, warning: str | None) -> Infos:
    if warning:
        log.warning(warning)
    return infos
