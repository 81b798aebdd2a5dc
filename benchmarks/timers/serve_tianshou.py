"""Serves timings of `rivals.py`."""

from functools import partial

import numpy as np
import torch
from rivals import ATOMS, BATCH, BINS, CAPACITY, CRITICS, EPOCHS, EPSILON, HIDDEN, MINIBATCH, WARMUP, make_env, serve
from tianshou import data
from tianshou.algorithm.imitation.gail import GAIL
from tianshou.algorithm.modelbased import icm, psrl
from tianshou.algorithm.modelfree import (
    a2c,
    bdqn,
    c51,
    ddpg,
    discrete_sac,
    dqn,
    fqf,
    iqn,
    npg,
    ppo,
    qrdqn,
    rainbow,
    redq,
    reinforce,
    sac,
    td3,
    trpo,
)  # fmt: skip
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.env import ContinuousToDiscrete, DummyVectorEnv
from tianshou.exploration import GaussianNoise
from tianshou.utils.net import common, continuous, discrete
from tianshou.utils.torch_utils import policy_within_training_step

adam = partial(AdamOptimizerFactory, lr=3e-4)


def on_policy(name, body, actions):
    actor = discrete.DiscreteActor(preprocess_net=body(activation=torch.nn.Tanh), action_shape=2, softmax_output=False)
    parts = {"policy": reinforce.DiscreteActorPolicy(actor=actor, action_space=actions), "optim": adam()}
    if name == "reinforce":
        return reinforce.Reinforce(**parts)
    parts |= {"critic": discrete.DiscreteCritic(preprocess_net=body(activation=torch.nn.Tanh)), "max_batchsize": 2048}
    if name in ("npg", "trpo"):
        return (npg.NPG if name == "npg" else trpo.TRPO)(optim_critic_iters=EPOCHS, **parts)
    parts["max_grad_norm"] = 0.5
    if name == "a2c":
        return a2c.A2C(**parts)
    if name == "icm":
        features = common.MLP(input_dim=4, output_dim=32, hidden_sizes=HIDDEN)
        model = discrete.IntrinsicCuriosityModule(
            feature_net=features, feature_dim=32, action_dim=2, hidden_sizes=HIDDEN
        )
        weights = {"lr_scale": 1, "reward_scale": 0.1, "forward_loss_weight": 0.2}
        return icm.ICMOnPolicyWrapper(wrapped_algorithm=ppo.PPO(**parts), model=model, optim=adam(), **weights)

    class ChoiceGAIL(GAIL):
        """Its own takes continuous actions only."""

        def disc(self, batch):
            return self.disc_net(
                torch.as_tensor(np.c_[batch.obs, np.eye(2)[np.asarray(batch.act, int)]], dtype=torch.float32)
            )

    seen, flags = np.random.default_rng(0).normal(size=(5_000, 4)), np.zeros(5_000, bool)
    expert = data.ReplayBuffer.from_data(seen, np.arange(5_000) % 2, np.ones(5_000), flags, flags, flags, seen)
    judge = common.MLP(input_dim=6, output_dim=1, hidden_sizes=HIDDEN, activation=torch.nn.Tanh)
    return ChoiceGAIL(expert_buffer=expert, disc_net=judge, disc_optim=adam(), **parts)


def by_value(name, body, actions):
    acting, learning = {"action_space": actions, "eps_training": EPSILON}, {"optim": adam(), "target_update_freq": 250}
    atoms = ATOMS.get(name)
    if name == "her":
        keyed = common.get_dict_state_decorator(
            dict.fromkeys(keys := ["observation", "achieved_goal", "desired_goal"], 15), keys
        )
        model = keyed[0](common.Net)(state_shape=45, action_shape=15, hidden_sizes=HIDDEN)
        return dqn.DQN(policy=dqn.DiscreteQLearningPolicy(model=model, **acting), **learning)
    if name == "bdq":
        model = common.BranchingNet(
            state_shape=3, num_branches=1, action_per_branch=BINS, common_hidden_sizes=list(HIDDEN)
        )
        return bdqn.BDQN(policy=bdqn.BDQNPolicy(model=model, **acting), **learning)
    if name == "c51":
        return c51.C51(policy=c51.C51Policy(body(action_shape=2, softmax=True, num_atoms=atoms), **acting), **learning)
    if name == "rainbow":
        noisy = {"linear_layer": discrete.NoisyLinear}
        model = body(action_shape=2, softmax=True, num_atoms=atoms, dueling_param=(noisy, noisy), **noisy)
        return rainbow.RainbowDQN(policy=c51.C51Policy(model, action_space=actions), **learning)
    if name == "qrdqn":
        policy = qrdqn.QRDQNPolicy(model=body(action_shape=2, num_atoms=atoms), **acting)
        return qrdqn.QRDQN(policy=policy, num_quantiles=atoms, **learning)
    layers = {
        "preprocess_net": common.Net(state_shape=4, hidden_sizes=HIDDEN[:1]),
        "action_shape": 2,
        "hidden_sizes": HIDDEN[1:],
    }
    if name == "iqn":
        sizes = dict.fromkeys(("sample_size", "online_sample_size", "target_sample_size"), atoms)
        return iqn.IQN(
            policy=iqn.IQNPolicy(model=discrete.ImplicitQuantileNetwork(**layers), **sizes, **acting), **learning
        )
    proposal = discrete.FractionProposalNetwork(atoms, HIDDEN[0])
    policy = fqf.FQFPolicy(model=discrete.FullQuantileFunction(**layers), fraction_model=proposal, **acting)
    return fqf.FQF(policy=policy, fraction_optim=adam(), num_fractions=atoms, **learning)


def actor_critic(name, body, actions):
    parts, alpha = {"policy_optim": adam(), "critic_optim": adam()}, sac.AutoAlpha(-1.0, 0.0, adam())
    if name == "discretesac":
        actor = discrete.DiscreteActor(preprocess_net=body(), action_shape=2, softmax_output=False)
        parts |= {key: discrete.DiscreteCritic(preprocess_net=body(), last_size=2) for key in ("critic", "critic2")}
        policy, alpha = (
            discrete_sac.DiscreteSACPolicy(actor=actor, action_space=actions),
            sac.AutoAlpha(0.35, 0.0, adam()),
        )
        return discrete_sac.DiscreteSAC(policy=policy, alpha=alpha, **parts)
    layers = {"linear_layer": partial(common.EnsembleLinear, CRITICS)} if name == "redq" else {}
    joined = body(action_shape=1, concat=True, **layers)
    parts["critic"] = continuous.ContinuousCritic(preprocess_net=joined, flatten_input=name != "redq", **layers)
    if name == "redq":
        actor = continuous.ContinuousActorProbabilistic(
            preprocess_net=body(), action_shape=1, unbounded=True, conditioned_sigma=True
        )
        return redq.REDQ(
            policy=redq.REDQPolicy(actor=actor, action_space=actions), ensemble_size=CRITICS, alpha=alpha, **parts
        )
    actor = continuous.ContinuousActorDeterministic(preprocess_net=body(), action_shape=1)
    policy = ddpg.ContinuousDeterministicPolicy(
        actor=actor, action_space=actions, exploration_noise=GaussianNoise(sigma=0.1)
    )
    return (ddpg.DDPG if name == "ddpg" else td3.TD3)(policy=policy, **parts)


def tabular(name, body, actions):
    priors = {
        "trans_count_prior": np.ones((16, 4, 16)),
        "rew_mean_prior": np.zeros((16, 4)),
        "rew_std_prior": np.ones((16, 4)),
    }
    return psrl.PSRL(policy=psrl.PSRLPolicy(action_space=actions, epsilon=1e-3, **priors))


def build(name, rival):
    def make():
        return ContinuousToDiscrete(make_env(rival.env), BINS) if name == "bdq" else make_env(rival.env)

    example, rows = make(), rival.envs * rival.rollout
    family = (
        actor_critic if name in ("discretesac", "redq", "ddpg", "td3") else by_value if rival.replays else on_policy
    )
    body = partial(common.Net, state_shape=example.observation_space.shape, hidden_sizes=HIDDEN)
    algorithm = (tabular if name == "psrl" else family)(name, body, example.action_space)
    buffer = {
        "rainbow": partial(data.PrioritizedVectorReplayBuffer, alpha=0.5, beta=0.5),
        "her": partial(
            data.HERVectorReplayBuffer,
            compute_reward_fn=getattr(example, "compute_reward", None),
            horizon=15,
            future_k=4,
        ),
    }.get(name, data.VectorReplayBuffer)(CAPACITY if rival.replays else rows, rival.envs)
    collector = data.Collector(algorithm, DummyVectorEnv([make] * rival.envs), buffer, exploration_noise=True)
    collector.reset()

    def run_round():
        with policy_within_training_step(algorithm.policy):
            collector.collect(n_step=rows)
            if not rival.replays:
                algorithm.update(buffer, *((MINIBATCH, EPOCHS) if name in ("gail", "icm") else (rows, 1)))
                collector.reset_buffer(keep_statistics=True)
            for _ in range(rival.rollout * (rival.replays and len(buffer) > WARMUP)):
                algorithm.update(buffer, BATCH)

    return run_round


if __name__ == "__main__":
    serve(build)
