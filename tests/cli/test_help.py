import shlex

import pytest

from trainer_scripts.cli.parser import COMMANDS, FLAG_GROUPS, build_parser, settings_of


def test_the_bare_program_lists_every_command(cli):
    outcome = cli()
    assert outcome.code == 0 and all(f"\n  {name:<12}{x.summary}" in outcome.out for name, x in COMMANDS.items())


@pytest.mark.parametrize("name", COMMANDS)
def test_a_commands_help_leads_with_an_example_that_it_takes(cli, name):
    assert f"roberta-repro {name} {COMMANDS[name].example}".strip() in cli(name, "--help").out.split("options:")[0]
    assert settings_of(name, vars(build_parser().parse_args([name, *shlex.split(COMMANDS[name].example)])))


def test_each_grouped_flag_exists():
    flags = {action.dest for command in build_parser().commands.values() for action in command._actions}
    assert {name for names in FLAG_GROUPS.values() for name in names.split()} <= flags
