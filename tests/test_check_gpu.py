from types import SimpleNamespace

import pytest
import torch

from benchmarks.check_gpu import __main__ as check_gpu
from benchmarks.check_gpu import commands
from trainer_scripts.runs.options import check_one_device


@pytest.mark.parametrize("name", [None, "cuda", "cuda:0"])
def test_with_several_cards_the_commands_are_given_one_that_they_take(monkeypatch, name):
    given, cuda = [], torch.device("cuda")
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: cuda)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(commands, "trials", lambda device: given.append(device) or [])
    check_gpu._check_commands(check_gpu.chosen_device(name))
    assert given == ["cuda:0"]
    check_one_device(SimpleNamespace(device=cuda, world_size=1), given[0])
    with pytest.raises(SystemExit, match="sees no such GPU"):
        check_gpu.chosen_device("mps")
