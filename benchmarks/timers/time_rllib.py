"""time_rllib.py rate WORKLOAD SECONDS."""

import os
import sys
import tempfile
from pathlib import Path

from workloads import REPLAY_CAPACITY, RateClock, chosen


def configure(work):
    from ray.rllib.algorithms import dqn, ppo, sac

    model = {"fcnet_hiddens": list(work.hidden), "fcnet_activation": "tanh" if work.epochs else "relu"}
    if work.algorithm == "ppo":
        model["vf_share_layers"] = False
        config = ppo.PPOConfig().training(use_kl_loss=False, num_epochs=work.epochs, minibatch_size=work.batch)
        config.training(train_batch_size_per_learner=work.round_steps)
    else:
        config = dqn.DQNConfig().training(double_q=False, dueling=False) if work.algorithm == "dqn" else sac.SACConfig()
        model["head_fcnet_hiddens"] = []
        config.env_runners(rollout_fragment_length=work.rollout).training(
            train_batch_size_per_learner=work.batch,
            num_steps_sampled_before_learning_starts=work.warmup,
            replay_buffer_config={"type": "EpisodeReplayBuffer", "capacity": REPLAY_CAPACITY},
        )
    config.env_runners(num_env_runners=0, num_envs_per_env_runner=work.envs)
    return config.environment(work.env).rl_module(model_config=model)


def rate(name, seconds):
    import ray

    ray.init(include_dashboard=False, log_to_driver=False)
    work = chosen(name)
    algorithm, clock = configure(work).build_algo(), RateClock(work, seconds)
    while clock.running(algorithm.train()["env_runners"]["num_env_steps_sampled_lifetime"]):
        pass
    ray.shutdown()


if __name__ == "__main__":
    # A Ray head asks cloud metadata addresses where it is running, unless its home holds this file.
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        os.environ |= {
            "HOME": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        }
        rate(*sys.argv[2:])
