"""`paceline eval`."""

from paceline.cli.config_file import read_env_kwargs
from paceline.cli.flags import WORKER_OPTIONS, Parser
from paceline.cli.objects import imported, make_callbacks
from paceline.cli.printing import describe_stats, keeping_output_clean, show
from paceline.collect.collector import evaluate
from paceline.policy.agent import load

_OWN = ("network", "distribution", "preprocess")
_PASSED_ON = ("env", "episodes", "seed", "envs", "explore", *WORKER_OPTIONS)


def run(arguments: list[str]) -> int:
    parser = Parser("eval", "Score a saved policy on whole episodes.")
    parser.add_argument("policy", metavar="POLICY", help="a policy file, such as runs/cartpole/best")
    parser.add_env("by default, the one that it was trained on")
    parser.add_argument("--episodes", metavar="N", help="(default: 10)")
    parser.add_argument("--seed", metavar="N", help="(default: 0)")
    parser.add_argument("--envs", metavar="N", help="copies of the environment (default: 1)")
    parser.add_argument("--explore", action="store_true", help="sample actions as in training")
    parser.add_workers()
    for name in _OWN:
        many = "+" if name == "preprocess" else None
        parser.add_argument(f"--{name}", metavar="MODULE:NAME", nargs=many, help="needed only if it used your own")
    parser.add_callbacks()
    options = parser.parse(arguments)
    with keeping_output_clean(options):
        stats = evaluate(
            load(options["policy"], **{name: imported(options[name]) for name in _OWN if name in options}),
            env_kwargs=read_env_kwargs(options.get("env_kwargs")),
            callbacks=make_callbacks(options.get("callbacks")),
            **{name: options[name] for name in _PASSED_ON if name in options},
        )
    show(options, stats.to_json(), describe_stats(stats))
    return 0
