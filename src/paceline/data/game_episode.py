"""One episode of a game: finished, or as it stands at a step."""

from collections.abc import Mapping
from typing import Any, Self

from paceline.data.episode import Episode, Watched
from paceline.data.roster import AgentId


class GameEpisode(Watched):
    """Its length is in the game's steps, and each of its `infos` is a dict by agent.

    `agents[id]` is an `Episode` of that agent's moves whose outcome has been seen. One that leaves and comes back has
    several, in `stays[id]`, and `agents[id]` is the latest.
    """

    def __init__(self, policies: Mapping[AgentId, str]) -> None:
        super().__init__()
        self.policies = dict(policies)
        self.returns: dict[AgentId, float] = {}
        self.stays: dict[AgentId, list[Episode]] = {}
        self._turns: dict[AgentId, list[list[int]]] = {}  # Which of our infos each stay has.

    def __getattr__(self, name: str) -> Any:
        advice = f" Use episode.agents[id].{name}." if isinstance(vars(Episode).get(name), property) else ""
        raise AttributeError(f"The episode of a game has no {name!r}.{advice}")

    @property
    def agents(self) -> dict[AgentId, Episode]:
        return {agent: stays[-1] for agent, stays in self.stays.items()}

    def reveal_move(self, agent: AgentId, stay: Episode, turn: int, terminated: bool, truncated: bool) -> None:
        """The latest step showed the outcome of the move that the agent made at `turn`."""
        if not len(stay):
            self._begin(agent, stay, [turn])
        self._turns[agent][-1].append(len(self))
        stay.reveal(self.infos[-1].get(agent, {}), terminated, truncated)

    def state(self) -> dict[str, Any]:
        stays = {
            agent: [(stay.state(), stay.terminated, stay.truncated) for stay in own]
            for agent, own in self.stays.items()
        }
        return {"user": self.user, "logged": self._logged, "game": (self.policies, self.returns, stays, self._turns)}

    @classmethod
    def from_state(cls, state: dict[str, Any], env: int, infos: list[dict]) -> Self:
        policies, returns, stays, turns = state["game"]
        game = cls(policies)
        game.user, game._logged, game.returns = state["user"], state["logged"], returns
        game.env, game.infos, game._length = env, infos, len(infos) - 1
        for agent, own in stays.items():
            for (stored, *flags), own_turns in zip(own, turns[agent], strict=True):
                game._begin(agent, stay := Episode.from_state(stored, env, []), own_turns)
                stay.terminated, stay.truncated = flags
        return game

    def _begin(self, agent: AgentId, stay: Episode, turns: list[int]) -> None:
        stay.infos = [self.infos[turn].get(agent, {}) for turn in turns]
        stay.env, stay.evaluating, stay._logged = self.env, self.evaluating, self._logged
        self.stays.setdefault(agent, []).append(stay)
        self._turns.setdefault(agent, []).append(turns)
