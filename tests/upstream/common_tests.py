"""Transformers' tests for every model, on our six classes and on stock's. `make test-upstream` runs them."""

import importlib
import sys
import unittest
from types import SimpleNamespace

import torch
import transformers
from support.models import HEADS, padded_batch
from transformers.models.auto import get_values

import modeling_roberta_repro as ours

# The source distribution leaves out the two files that hold these.
for module, mixin in (
    ("exporters.test_export", "ExportTesterMixin"),
    ("generation.test_utils", "GenerationTesterMixin"),
):
    sys.modules[f"fetched.{module}"] = SimpleNamespace(**{mixin: type(mixin, (), {})})
common = importlib.import_module("fetched.test_modeling_common")


def with_our_names(mapping):
    """The tests choose a class's inputs and labels by its name."""
    names = get_values(mapping)
    return names + [name.replace("Roberta", "RobertaRepro") for name in names if str(name).startswith("Roberta")]


common.get_values = with_our_names


class Shapes:
    """What the tests call a model tester."""

    batch_size, seq_length, num_choices, is_training = 13, 7, 4, True
    vocab_size, hidden_size, num_hidden_layers, num_attention_heads = 300, 32, 2, 4

    def __init__(self, config_class):
        self.config_class = config_class

    def get_config(self):
        sizes = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads")
        return self.config_class(
            **{name: getattr(self, name) for name in sizes}, intermediate_size=37, type_vocab_size=2
        )

    def prepare_config_and_inputs_for_common(self):
        batch = padded_batch([self.seq_length - row % 4 for row in range(self.batch_size)])
        batch["token_type_ids"] = torch.randint_like(batch["input_ids"], 2)
        return self.get_config(), {name: x.to(common.torch_device) for name, x in batch.items()}


class StockTest(common.ModelTesterMixin, unittest.TestCase):
    all_model_classes = tuple(getattr(transformers, f"Roberta{head}") for head in HEADS)
    model_tester = Shapes(transformers.RobertaConfig)
    model_split_percents = [0.5, 0.8, 0.9]


class OursTest(common.ModelTesterMixin, unittest.TestCase):
    all_model_classes = tuple(getattr(ours, f"RobertaRepro{head}") for head in HEADS)
    model_tester = Shapes(ours.RobertaReproConfig)
    model_split_percents = StockTest.model_split_percents
