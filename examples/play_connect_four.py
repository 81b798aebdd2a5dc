"""Play Connect Four in the terminal against a policy.

paceline train ppo classic/connect_four-v3 --self-play --out runs/connect-four
python examples/play_connect_four.py runs/connect-four/best [--second]
"""

import argparse

import pettingzoo

from paceline import load


def show(observation):
    """An observation has the discs of the player who sees it, and then the other's."""
    for row in observation["observation"]:
        print(" ".join("X" if own else "O" if other else "." for own, other in row))
    print("1 2 3 4 5 6 7")


def ask(observation):
    columns = [str(column + 1) for column, is_open in enumerate(observation["action_mask"]) if is_open]
    while (answer := input("Your column (you are X): ").strip()) not in columns:
        print(f"Choose from {', '.join(columns)}.")
    return int(answer) - 1


def play(policy, person):
    game = pettingzoo.make("aec", "classic/connect_four-v3")
    game.reset()
    while not any(game.terminations.values()):
        observation = game.observe(game.agent_selection)
        if game.agent_selection == person:
            show(observation)
            game.step(ask(observation))
        else:
            game.step(column := policy.act(observation))
            print(f"The policy plays {column + 1}.")
    show(game.observe(person))
    print({1: "You win.", 0: "It is a draw.", -1: "The policy wins."}[game.rewards[person]])


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("policy")
    parser.add_argument("--second", action="store_true", help="let the policy start")
    options = parser.parse_args(arguments)
    person, other = ("player_1", "player_0") if options.second else ("player_0", "player_1")
    try:
        play(load(options.policy).for_agent(other), person)
    except (EOFError, KeyboardInterrupt):
        print()


if __name__ == "__main__":
    main()
