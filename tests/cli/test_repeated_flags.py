"""A flag that is given twice takes both values, or is refused."""

import pytest

from tokenization.errors import InputError
from trainer_scripts.cli.parser import COMMANDS, build_parser
from trainer_scripts.cli.trainer_flags import parse_trainer_flags


def two_values(action):
    return list(action.choices)[:2] if action.choices else ["1", "2"]


@pytest.mark.parametrize("command", COMMANDS)
def test_no_flag_of_any_command_loses_a_value(cli, command):
    parser = build_parser(command).commands[command]
    for action in parser._actions:
        action.required = False
    for action in [action for action in parser._actions if action.option_strings and action.nargs != 0]:
        flag, (first, second) = action.option_strings[0], two_values(action)
        words = [flag, first, flag, second]
        if action.nargs in (1, "+"):
            assert getattr(parser.parse_args(words), action.dest) == [first, second]
        else:
            cli(command, *words).refused(f"{flag} is given twice, as {first}")


def test_a_switch_cannot_be_both_on_and_off_and_one_value_may_be_repeated(cli):
    cli("finetune", "model", "--few-shot", "--no-few-shot").refused("--few-shot is given twice")
    given = build_parser().parse_args(["verify", "--json", "--device", "cpu", "--json", "--device=cpu"])
    assert (given.json, given.device) == (True, "cpu")


@pytest.mark.parametrize(
    "flags", ["--learning_rate 0 --learning-rate=1e-4", "--bf16 true --bf16 false", "--max_steps 1 --max_steps 2"]
)
def test_a_flag_of_trainer_is_refused_the_second_time(flags):
    with pytest.raises(InputError, match=f"{flags.split()[0]} is given twice"):
        parse_trainer_flags(flags.split(), "finetune")


def test_a_list_of_trainer_is_extended():
    given = parse_trainer_flags(["--debug", "underflow_overflow", "--debug", "tpu_metrics_debug"], "pretrain")
    assert given == {"debug": ["underflow_overflow", "tpu_metrics_debug"]}
