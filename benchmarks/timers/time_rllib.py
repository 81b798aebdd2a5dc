"""time_rllib.py rate WORKLOAD SECONDS."""

import sys

from workloads import REPLAY_CAPACITY, RateClock, chosen, make_game, own_cluster, write_json_logs


def configure(work):
    from ray.rllib.algorithms import dqn, impala, ppo, sac

    model = {"fcnet_hiddens": list(work.hidden), "fcnet_activation": "tanh" if work.epochs else "relu"}
    if work.algorithm == "ppo":
        model["vf_share_layers"] = False
        config = ppo.PPOConfig().training(use_kl_loss=False, num_epochs=work.epochs, minibatch_size=work.batch)
        config.training(train_batch_size_per_learner=work.round_steps)
    elif work.algorithm == "impala":
        model["vf_share_layers"] = False
        config = impala.IMPALAConfig().training(train_batch_size_per_learner=work.batch).learners(num_learners=0)
        config.env_runners(rollout_fragment_length=work.rollout).reporting(min_time_s_per_iteration=1)
    else:
        config = dqn.DQNConfig().training(double_q=False, dueling=False) if work.algorithm == "dqn" else sac.SACConfig()
        model["head_fcnet_hiddens"] = []
        config.env_runners(rollout_fragment_length=work.rollout).training(
            train_batch_size_per_learner=work.batch,
            num_steps_sampled_before_learning_starts=work.warmup,
            replay_buffer_config={"type": "EpisodeReplayBuffer", "capacity": REPLAY_CAPACITY},
        )
    config.env_runners(num_env_runners=work.workers, num_envs_per_env_runner=work.envs // max(work.workers, 1))
    if not work.game:
        return config.environment(work.env).rl_module(model_config=model)
    from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
    from ray.rllib.core.rl_module.rl_module import RLModuleSpec
    from ray.tune.registry import register_env

    register_env("game", lambda _: rllib_game(work.env))
    config.environment("game").multi_agent(policies={"shared"}, policy_mapping_fn=lambda *_, **__: "shared")
    module = RLModuleSpec(masked_module() if work.env.startswith("classic/") else None, model_config=model)
    return config.rl_module(rl_module_spec=MultiRLModuleSpec(rl_module_specs={"shared": module}))


def masked_module():
    from ray.rllib.examples.rl_modules.classes.action_masking_rlm import ActionMaskingTorchRLModule

    return ActionMaskingTorchRLModule


def rllib_game(name):
    """RLlib's masking module needs the board flat, as floats, and under the key "observations"."""
    import numpy as np
    from gymnasium.spaces import Box, Dict
    from pettingzoo.utils import BaseWrapper
    from ray.rllib.env.wrappers.pettingzoo_env import ParallelPettingZooEnv, PettingZooEnv

    class Flat(BaseWrapper):
        space = Dict(observations=Box(0, 1, (84,)), action_mask=Box(0, 1, (7,)))

        def observation_space(self, agent):
            return self.space

        def observe(self, agent):
            seen = self.env.observe(agent)
            board, mask = (seen[key].ravel().astype(np.float32) for key in ("observation", "action_mask"))
            return {"observations": board, "action_mask": mask}

    game = make_game(name)
    return PettingZooEnv(Flat(game)) if name.startswith("classic/") else ParallelPettingZooEnv(game)


def rate(name, seconds):
    if (work := chosen(name)).env == "logs":
        from ray.rllib.offline.json_reader import JsonReader

        reader, clock, steps = JsonReader(write_json_logs("packed" in work.algorithm)), RateClock(work, seconds), 0
        while clock.running(steps):
            steps += sum(batch.count for batch in reader.read_all_files())
        return
    algorithm, clock = configure(work).build_algo(), RateClock(work, seconds)
    while clock.running(algorithm.train().get("env_runners", {}).get("num_env_steps_sampled_lifetime", 0)):
        pass


if __name__ == "__main__":
    with own_cluster(cpus=3):
        rate(*sys.argv[2:])
