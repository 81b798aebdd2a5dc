"""time_random.py rate WORKLOAD SECONDS: a game under random play, in the barest loop that PettingZoo allows."""

import random
import sys

from workloads import RateClock, chosen, make_game


def together(game, rng):
    while True:
        game.reset()
        while game.agents:
            game.step({agent: rng.randrange(game.action_space(agent).n) for agent in game.agents})
            yield


def in_turns(game, rng):
    while True:
        game.reset()
        for _ in game.agent_iter():
            observation, _, terminated, truncated, _ = game.last()
            if terminated or truncated:
                game.step(None)
            else:
                game.step(rng.choice(observation["action_mask"].nonzero()[0].tolist()))
                yield


def rate(name, seconds):
    work, rng = chosen(name), random.Random(0)
    games = [make_game(work.env) for _ in range(work.envs)]
    loops = [(in_turns if hasattr(game, "last") else together)(game, rng) for game in games]
    clock, steps = RateClock(work, seconds), 0
    while clock.running(steps):
        for loop in loops:
            next(loop)
        steps += work.envs


if __name__ == "__main__":
    rate(*sys.argv[2:])
