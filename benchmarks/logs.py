"""Learning from logs, reading them and estimating from them. FOLDER has RLlib's sample logs, for the learning tasks."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np

from paceline import BC, MARWIL, Collector, Dataset, Trainer, estimate, evaluate, load, preset, read


def write_logs(path, steps, observations=4, actions=0, length=200):
    """With no `actions`, there are two choices."""
    rng, rows = np.random.default_rng(0), np.arange(steps)
    taken = rng.uniform(-1, 1, (steps, actions)).astype(np.float32) if actions else rng.integers(2, size=steps)
    columns = {"obs": rng.random((steps, observations), np.float32), "action": taken, "reward": rng.random(steps)}
    np.savez(path.with_suffix(".npz"), **columns, terminated=rows % length == length - 1, probability=rows * 0 + 0.5)
    read(path.with_suffix(".npz")).write(path, overwrite=True)
    return path


def seconds(function):
    times = []
    for _ in range(5):
        started = time.perf_counter()
        function()
        times.append(time.perf_counter() - started)
    return median(times), times[0]


def learning(folder, out):
    pendulum = read(str(folder / "pendulum_*_sac_50eps.zip"), unit_actions=True)
    cartpole = {"env": "CartPole-v1", "data": read(folder / "cartpole-large.json", step_limit=200)}
    tasks = {kind.__name__: ({"algorithm": kind()} | cartpole, 2_000) for kind in (BC, MARWIL)}
    tasks |= {name: (preset(name, "Pendulum-v1") | {"data": pendulum}, 10_000) for name in ("iql", "td3bc", "cql")}
    for name, (arguments, steps) in tasks.items():
        scores = []
        for seed in range(3):
            Trainer(**arguments, seed=seed, out=out / f"{name}-{seed}", loggers=[]).train(steps)
            scores.append(evaluate(load(out / f"{name}-{seed}/last"), episodes=100, envs=50, seed=1000).return_mean)
        print(f"| {name} | {arguments['env']} | {steps:,} | {', '.join(f'{x:.0f}' for x in scores)} |", flush=True)


def parquet(folder, out):
    for observations, actions in ((4, 0), (17, 6)):
        path = write_logs(out / "logs.parquet", 2_000_000, observations, actions)
        print(f"{observations} observations: {2 / seconds(lambda path=path: read(path))[0]:.1f}M steps a second")


def estimators(folder, out):
    for length in (1, 200):
        data = read(write_logs(out / "logs.parquet", 1_000_000, length=length))
        targets = {"function": lambda seen: np.tile([0.51, 0.49], (len(seen), 1))}
        targets["64×64 policy"] = Trainer(BC(hidden=(64, 64)), data=data).agent
        for name, target in targets.items():
            usual, first = seconds(lambda: estimate(target, data, estimators="is pdis wis wpdis", explore=True))  # noqa: B023
            print(f"1M steps in episodes of {length}, {name}: {usual:.2f} s, the first time {first:.2f} s")


def memory(folder, out):
    program = "import sys, paceline as p; p.Trainer(p.BC(), data=sys.argv[1], loggers=[]).train(2_500)"
    program += "; print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    for steps in (1_200_000, 12_000_000):
        path = write_logs(out / "logs.parquet", steps, 17, 6)
        peak = subprocess.run([sys.executable, "-c", program, path], capture_output=True, check=True).stdout
        print(f"BC on {path.stat().st_size / 1e6:,.0f} MB of Parquet peaks at {int(peak) / 1e3:,.0f} MB", flush=True)


def direct(folder, out):
    """How well a network model does, on 200 episodes of a half-trained policy."""
    tasks = {
        "CartPole-v1": ({"max_episode_steps": 100}, (500, 750, 2_000)),
        "Pendulum-v1": ({}, (20_000, 26_000, 60_000)),
    }
    for env, (kwargs, stages) in tasks.items():
        trainer = Trainer(**preset("ppo", env), env_kwargs=kwargs, seed=1, loggers=[])
        agents = [trainer.train(steps) and trainer.agent for steps in stages]
        logs = Dataset(Collector(None, agents[0], envs=50, explore=True).collect(episodes=200).episodes)
        for agent, explore in zip(agents, (False, True, False), strict=True):
            episodes = Collector(None, agent, envs=100, explore=explore, seed=5).collect(episodes=400).episodes
            for gamma in (0.9, 0.97, 1.0):
                truth = np.mean([each.rewards @ gamma ** np.arange(len(each)) for each in episodes])
                found = estimate(agent, logs, gamma=gamma, explore=explore, estimators="dm")["dm"]
                verdict = (
                    "unreliable" if not found.reliable else "held" if found.low <= truth <= found.high else "MISSED"
                )
                interval = f"{found.value:.1f} ({found.low:.1f} to {found.high:.1f})"
                print(f"| {env} | {gamma} | {truth:.1f} | {interval} | {verdict} |", flush=True)


def main():
    tasks = {task.__name__: task for task in (learning, parquet, estimators, memory, direct)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(tasks), help=", ".join(tasks))
    parser.add_argument("--folder", type=Path, default=Path("../shared/data/rllib-json"))
    options = parser.parse_args()
    for name in options.tasks:
        with tempfile.TemporaryDirectory() as out:
            tasks[name](options.folder, Path(out))


if __name__ == "__main__":
    main()
