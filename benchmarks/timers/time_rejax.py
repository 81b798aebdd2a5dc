"""time_rejax.py rate WORKLOAD SECONDS. It trains a fixed number of steps in one call, so that call is repeated."""

import sys

import jax
import rejax
from workloads import EPSILON, REPLAY_CAPACITY, RateClock, chosen


def rate(name, seconds):
    work = chosen(name)
    steps = 200 * work.round_steps if work.algorithm == "ppo" else 20_000
    settings = {"env": work.env.removeprefix("gymnax/"), "num_envs": work.envs, "total_timesteps": steps}
    settings |= {"eval_freq": steps, "skip_initial_evaluation": True}
    if work.algorithm == "ppo":
        network = {"hidden_layer_sizes": work.hidden, "activation": "tanh"}
        batches = {
            "num_steps": work.rollout,
            "num_epochs": work.epochs,
            "num_minibatches": work.round_steps // work.batch,
        }
        model = rejax.PPO.create(agent_kwargs=network, **batches, **settings)
    else:  # Its layers are always the workload's.
        settings |= {"batch_size": work.batch, "buffer_size": REPLAY_CAPACITY, "fill_buffer": work.warmup}
        settings |= {"eps_start": EPSILON, "eps_end": EPSILON, "ddqn": False, "target_update_freq": 500}
        model = rejax.DQN.create(agent_kwargs={"activation": "relu"}, num_epochs=1, **settings)
    train, clock, total = jax.jit(model.replace(eval_callback=lambda *_: ()).train), RateClock(work, seconds), 0
    while clock.running(total):
        jax.block_until_ready(train(jax.random.PRNGKey(total)))
        total += steps


if __name__ == "__main__":
    rate(*sys.argv[2:])
