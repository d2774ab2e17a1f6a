"""Few-shot training of a sentence embedder. Each class starts at the centre of its rows and its name."""

from dataclasses import replace

import torch
from torch import nn
from transformers import PreTrainedModel

from modeling_roberta_repro.layers import EncoderLayer

from ..data import NAME_WEIGHT
from ..method import Found, Start
from .method import FewShot, labelled_states, words_by_label
from .readout import Readout, class_centres, fit_readout, ridge_regression, set_head

GAIN = 512.0  # Of the mean over the residual. States of up to 100 stay within fp16's range.


class FromEmbedder(FewShot):
    def fit_start(self, start: Start, found: Found | None) -> Start:
        if self._takes_mean:
            add_pooling_layer(start.model)
        start.model.to(self.run.device)
        if not found:
            set_head(start.model, self.run.processes.on_first(lambda: self._readout(start)))
            found = {"label_words": words_by_label(start.data.task, self.words)}
        return replace(start, found=found)

    def reading(self, found: Found) -> str:
        return "as the mean of its tokens" if self._takes_mean else "at its first token"

    @property
    def _takes_mean(self) -> bool:
        """The mean stands in for any other pooling, which no encoder layer can do. The head stands in for `Dense`."""
        return self.origin.model.poolings != ["cls"]

    def _readout(self, start: Start) -> Readout:
        data = start.data
        rows = labelled_states(start.model, data.task, data.trained, data.names * NAME_WEIGHT, 0)
        return fit_readout(rows, {class_centres: 1.0, ridge_regression: 0.0})


@torch.no_grad()
def add_pooling_layer(model: PreTrainedModel) -> None:
    """Take the mean of the tokens in one more encoder layer, so that an ordinary classifier finds it at `<s>`.

    With no queries and keys, attention takes the mean of all tokens. Its output is made so large that the residual
    counts for nothing, and layer norm then scales the mean to a fixed length. The feed-forward half adds zero.
    """
    layers, config = model.base_model.encoder.layer, model.config
    layer = EncoderLayer(config, len(layers))
    for linear in (module for module in layer.modules() if isinstance(module, nn.Linear)):
        linear.weight.zero_()
        linear.bias.zero_()
    layer.attention.self.value.weight.fill_diagonal_(1.0)
    layer.attention.output.dense.weight.fill_diagonal_(GAIN)
    layers.append(layer.requires_grad_(False).train(model.training).to(model.device))
    config.num_hidden_layers += 1
