"""Measures runs on a Ray cluster that it starts on loopback. Name any of its parts: scaling, stages, faults."""

import os
import signal
import sys
import tempfile
import threading
import time
from statistics import median

import gymnasium
from timers.workloads import own_cluster

from paceline import IMPALA, PPO, Evaluation, Trainer, evaluate, load, preset


class Sleepy(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1"))

    def step(self, action):
        time.sleep(0.005)
        return super().step(action)


def rate(trainer, seconds=4):
    first, started = trainer.steps, time.perf_counter()
    for report in trainer.iterate(10**9):
        if (passed := time.perf_counter() - started) > seconds:
            return (report.steps - first) / passed
    return None


def scaling():
    print("| steps a second, at 5 ms a step | 1 sampler | 8 samplers | ratio |\n|---|---|---|---|")
    for algorithm in (PPO(epochs=4, minibatch=256), IMPALA(rollout=128)):
        options = {"cluster": "auto", "loggers": []}
        with (
            Trainer(algorithm, Sleepy, envs=1, workers=1, **options) as one,
            Trainer(algorithm, Sleepy, envs=8, workers=8, **options) as eight,
        ):
            one.train(4 * 128), eight.train(4 * 1024)
            # A sampler that runs ahead has two pieces waiting after a pause, which must not count.
            rates = [[(rate(trainer, 1.5), rate(trainer))[1] for trainer in (one, eight)] for _ in range(3)]
        alone, together = map(median, zip(*rates, strict=True))
        print(f"| {type(algorithm).__name__} | {alone:,.0f} | {together:,.0f} | {together / alone:.2f}× |", flush=True)


def stages():
    """Each round is timed once its pieces are ready, so the driver has the machine to itself."""
    print("| copies a sampler × steps | intake, steps a second | µs a piece: orders | intake | learning | sampling |")
    print("|---|---|---|---|---|---|")
    for copies, rollout in ((1, 32), (8, 64), (16, 128), (64, 128)):
        options = {"envs": 4 * copies, "wait_for": 4 * copies, "workers": 4, "cluster": "auto", "loggers": []}
        with Trainer(IMPALA(rollout=rollout), "CartPole-v1", **options) as trainer:
            trainer.train(12 * copies * rollout)
            times = [timed_round(trainer._progress) for _ in range(15)]
        orders, intake, learning, sampling = (median(each) / 4 for each in zip(*times, strict=True))
        cells = " | ".join(f"{1e6 * each:,.0f}" for each in (orders, intake, learning, sampling))
        print(f"| {copies} × {rollout} | {copies * rollout / (orders + intake):,.0f} | {cells} |", flush=True)


def timed_round(progress):
    """Seconds of the driver's own CPU time for sending weights and orders, and then by the clock for the rest."""
    import ray

    sampler, learning = progress.sampler, progress.learning
    fleet, rows = sampler.copies.fleet, learning.round_steps
    fleet.finish([call for member in fleet.members for call in member.calls])
    started, cpu = time.perf_counter(), time.process_time()
    weights = sampler._briefer.weights()
    calls = [fleet.send(member, "sample", 0, rows // 4, "steps", weights, None) for member in fleet.members]
    orders = time.process_time() - cpu
    ray.wait([call.ref for call in calls], num_returns=4)
    sampled = time.perf_counter()
    fleet.finish(calls)
    sample = sampler._ledger.merge(
        list(zip(sampler.copies.owned.values(), (call.value for call in calls), strict=True))
    )
    progress.tracker.stats(sample)
    taken = time.perf_counter()
    progress.learn(sample)
    return orders, taken - sampled, time.perf_counter() - taken, (sampled - started) * min(os.cpu_count(), 4)


def kill_samplers(trainer, stop):
    """One a second after training starts, and then one every 20 s."""
    import ray

    members, pause = trainer._progress.sampler.copies.fleet.members, 1
    while not stop.wait(pause):
        members, pause = members[1:] + members[:1], 20
        os.kill(ray.get(members[0].actor.__ray_call__.remote(lambda _: os.getpid())), signal.SIGKILL)


def faults():
    print("| algorithm | seed | 450 first reached at step | best policy's score | samplers killed | steps in all |")
    print("|---|---|---|---|---|---|")
    for name, seed in ((name, seed) for name in ("impala", "appo", "apex") for seed in range(3)):
        options = {"cluster": "auto", "workers": 2, "seed": seed, "evaluation": Evaluation(25_000, 20), "loggers": []}
        with (
            tempfile.TemporaryDirectory() as out,
            Trainer(**preset(name, "CartPole-v1"), out=out, **options) as trainer,
        ):
            trainer.train(1)
            threading.Thread(target=kill_samplers, args=(trainer, stop := threading.Event())).start()
            reached = []
            for report in trainer.iterate(10**6):
                reached += [report.steps] * bool(report.evaluation and report.evaluation.return_mean >= 450)
                if reached and report.cluster.get("lost_samplers", 0) >= 2:
                    break
            stop.set()
            score, report = evaluate(load(f"{out}/best"), episodes=20, seed=1000).return_mean, trainer.report
        first, lost = f"{reached[0]:,}" if reached else "never", report.cluster.get("lost_samplers", 0)
        print(f"| {name} | {seed} | {first} | {score:.0f} | {lost} | {report.steps:,} |", flush=True)


if __name__ == "__main__":
    with own_cluster(cpus=9):
        for part in sys.argv[1:] or ("scaling", "stages", "faults"):
            {"scaling": scaling, "stages": stages, "faults": faults}[part]()
