"""time_d3rlpy.py rate WORKLOAD SECONDS."""

import sys

import d3rlpy
from workloads import RateClock, chosen, random_logs

CONFIGS = {"bc": "BCConfig", "iql": "IQLConfig", "td3bc": "TD3PlusBCConfig", "cql": "CQLConfig"}


def rate(name, seconds):
    work, logs = chosen(name), d3rlpy.dataset.MDPDataset(*random_logs())
    algorithm = getattr(d3rlpy.algos, CONFIGS[name])(batch_size=work.batch).create()
    algorithm.build_with_dataset(logs)
    clock, updates = RateClock(work, seconds), 0
    while clock.running(updates):
        algorithm.update(logs.sample_transition_batch(work.batch))
        updates += 1


if __name__ == "__main__":
    rate(*sys.argv[2:])
