"""Times worker processes against none, and against Gymnasium's AsyncVectorEnv. Run nothing else meanwhile."""

import time
from contextlib import closing
from statistics import median

import gymnasium

COPIES, REPEATS, SECONDS = 16, 5, 3


class Burning(gymnasium.Wrapper):
    """CartPole that also uses a millisecond of processor time at each step."""

    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1"))

    def step(self, action):
        end = time.thread_time() + 1e-3
        while time.thread_time() < end:
            pass
        return self.env.step(action)


def rate(take_steps):
    started, steps = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started) < SECONDS:
        steps += take_steps()
    return steps / elapsed


def compare(label, ours, theirs):
    ours(), theirs()
    first, second = map(median, zip(*((rate(ours), rate(theirs)) for _ in range(REPEATS)), strict=True))
    print(f"| {label} | {first:,.0f} | {second:,.0f} | {first / second:.2f}× |", flush=True)


def main():
    # Its processes are forked before JAX starts any threads.
    vector = gymnasium.make_vec("CartPole-v1", COPIES, vectorization_mode="async")
    from paceline import PPO, Collector, Trainer

    def training(workers):
        trainer = Trainer(PPO(), Burning, envs=COPIES, workers=workers, loggers=[])
        return lambda: trainer.train(trainer.steps + 1).collected.steps

    def step_vector():
        """With no policy and nothing recorded, and its reset steps counted."""
        for _ in range(128):
            vector.step(vector.action_space.sample())
        return 128 * COPIES

    print("| steps a second | 2 workers | the other | lead |\n|---|---|---|---|")
    compare("training PPO at 1 ms a step, against no workers", training(2), training(0))
    agent = Trainer(PPO(), "CartPole-v1").agent
    with closing(vector), Collector("CartPole-v1", agent, envs=COPIES, workers=2, explore=True) as collector:
        vector.reset(seed=0)
        label = "collecting CartPole with a policy, against AsyncVectorEnv with none"
        compare(label, lambda: collector.collect(steps=128 * COPIES).stats.steps, step_vector)


if __name__ == "__main__":
    main()
