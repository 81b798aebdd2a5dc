"""`paceline check`."""

from dataclasses import asdict

from paceline.cli.config_file import read_env_kwargs
from paceline.cli.flags import Parser
from paceline.cli.printing import keeping_output_clean, show
from paceline.envs.check import check


def run(arguments: list[str]) -> int:
    parser = Parser("check", "Play an environment at random and report its mistakes. Exits 2 if there are errors.")
    parser.add_env("a Gymnasium id, or module:name of a class or function", required=True)
    options = parser.parse(arguments)
    with keeping_output_clean(options):
        found = check(options["env"], read_env_kwargs(options.get("env_kwargs")))
    lines = [*(f"error: {text}" for text in found.errors), *(f"warning: {text}" for text in found.warnings)]
    if not found.errors:
        lines.append(f"No errors in {found.steps:,} steps and {found.episodes:,} episodes of {options['env']}.")
    show(options, asdict(found), lines)
    return 2 if found.errors else 0
