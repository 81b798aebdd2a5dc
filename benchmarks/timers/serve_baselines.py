"""Serves timings of `rivals.py` for Stable-Baselines3 with sb3-contrib, or for SBX: serve_baselines.py sb3|sbx."""

import sys
from functools import partial

import numpy as np
import sb3_contrib
import stable_baselines3
from rivals import ATOMS, BATCH, CAPACITY, EPOCHS, EPSILON, HIDDEN, WARMUP, make_env, serve
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.noise import NormalActionNoise


def build(name, rival):
    rows, network = rival.envs * rival.rollout, {"net_arch": list(HIDDEN)}
    settings = {"n_steps": rival.rollout}
    if rival.replays:
        settings = {"train_freq": rival.rollout, "gradient_steps": rival.rollout, "batch_size": BATCH}
        settings |= {"learning_starts": WARMUP, "buffer_size": CAPACITY}
    greedy = {"exploration_initial_eps": EPSILON, "exploration_final_eps": EPSILON}
    noisy = {"action_noise": NormalActionNoise(np.zeros(1), np.full(1, 0.1))}
    settings |= {
        "trpo": {"batch_size": rows, "n_critic_updates": EPOCHS, "cg_max_steps": 10},
        "qrdqn": greedy,
        "her": greedy | {"replay_buffer_class": stable_baselines3.HerReplayBuffer},
        "ddpg": noisy,
        "td3": noisy,
    }.get(name, {})
    network |= {"n_quantiles": ATOMS[name]} if name in ATOMS else {}
    title = {"her": "DQN", "crossq": "CrossQ"}.get(name, name.upper())
    if sys.argv[1] == "sbx":
        import sbx

        kind = getattr(sbx, title)
    else:
        kind = getattr(stable_baselines3, title, None) or getattr(sb3_contrib, title)
    env = make_vec_env(partial(make_env, rival.env), rival.envs)
    model = kind("MultiInputPolicy" if name == "her" else "MlpPolicy", env, policy_kwargs=network, **settings)
    model.set_logger(Logger(None, []))  # Or each call would make a new one.
    return partial(model.learn, rows, reset_num_timesteps=False)


if __name__ == "__main__":
    serve(build)
