"""time_tianshou.py rate WORKLOAD SECONDS."""

import sys

import gymnasium
import torch
from tianshou.algorithm.modelfree import dqn, ppo, reinforce, sac
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv, VectorEnvNormObs
from tianshou.utils.net import common, continuous, discrete
from tianshou.utils.torch_utils import policy_within_training_step
from torch.distributions import Categorical, Independent, Normal
from workloads import EPSILON, REPLAY_CAPACITY, RateClock, chosen


def adam():
    return AdamOptimizerFactory(lr=3e-4)


def build_ppo(body, actions):
    actor_body, critic_body = body(activation=torch.nn.Tanh), body(activation=torch.nn.Tanh)
    if isinstance(actions, gymnasium.spaces.Discrete):
        actor = discrete.DiscreteActor(preprocess_net=actor_body, action_shape=int(actions.n))
        acting = {"dist_fn": Categorical, "action_scaling": False}
    else:
        actor = continuous.ContinuousActorProbabilistic(
            preprocess_net=actor_body, action_shape=actions.shape, unbounded=True
        )
        acting = {"dist_fn": lambda moments: Independent(Normal(*moments), 1)}
    policy = reinforce.ProbabilisticActorPolicy(actor=actor, action_space=actions, **acting)
    critic = continuous.ContinuousCritic(preprocess_net=critic_body)
    return ppo.PPO(policy=policy, critic=critic, optim=adam(), max_grad_norm=0.5, max_batchsize=2048)


def build_dqn(body, actions):
    policy = dqn.DiscreteQLearningPolicy(
        model=body(action_shape=int(actions.n)), action_space=actions, eps_training=EPSILON
    )
    return dqn.DQN(policy=policy, optim=adam(), is_double=False, target_update_freq=250)


def build_sac(body, actions):
    parts = {"policy_optim": adam(), "alpha": sac.AutoAlpha(-float(actions.shape[0]), 0.0, adam())}
    for name in ("critic", "critic2"):
        parts[name] = continuous.ContinuousCritic(preprocess_net=body(action_shape=actions.shape, concat=True))
        parts[f"{name}_optim"] = adam()
    actor = continuous.ContinuousActorProbabilistic(
        preprocess_net=body(), action_shape=actions.shape, unbounded=True, conditioned_sigma=True
    )
    return sac.SAC(policy=sac.SACPolicy(actor=actor, action_space=actions), **parts)


def rate(name, seconds):
    work = chosen(name)
    example, envs = gymnasium.make(work.env), DummyVectorEnv([lambda: gymnasium.make(work.env)] * work.envs)

    def body(**options):
        return common.Net(state_shape=example.observation_space.shape, hidden_sizes=work.hidden, **options)

    algorithm = {"ppo": build_ppo, "dqn": build_dqn, "sac": build_sac}[work.algorithm](body, example.action_space)
    buffer = VectorReplayBuffer(work.round_steps if work.epochs else REPLAY_CAPACITY, work.envs)
    collector = Collector(algorithm, VectorEnvNormObs(envs) if work.normalize else envs, buffer, exploration_noise=True)
    collector.reset()
    steps, clock = 0, RateClock(work, seconds)
    with policy_within_training_step(algorithm.policy):
        while clock.running(steps):
            steps += collector.collect(n_step=work.round_steps).n_collected_steps
            if work.epochs:
                algorithm.update(buffer, work.batch, work.epochs)
                collector.reset_buffer(keep_statistics=True)
            elif steps >= work.warmup:
                algorithm.update(buffer, work.batch)


if __name__ == "__main__":
    rate(*sys.argv[2:])
