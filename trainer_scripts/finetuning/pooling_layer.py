"""An embedder's pooling as one more encoder layer, so that an ordinary classifier finds the text's vector at `<s>`.

With no queries and keys, attention takes the mean of all tokens. Its output is made so large that the residual counts
for nothing, and layer norm then scales the mean to a fixed length. The feed-forward half adds zero.
"""

import torch
from torch import nn
from transformers import PreTrainedModel

from modeling_roberta_repro.layers import EncoderLayer

GAIN = 512.0  # Of the mean over the residual. States of up to 100 stay within fp16's range.


@torch.no_grad()
def add_pooling_layer(model: PreTrainedModel) -> None:
    layers, config = model.base_model.encoder.layer, model.config
    layer = EncoderLayer(config, len(layers))
    for linear in (module for module in layer.modules() if isinstance(module, nn.Linear)):
        linear.weight.zero_()
        linear.bias.zero_()
    layer.attention.self.value.weight.fill_diagonal_(1.0)
    layer.attention.output.dense.weight.fill_diagonal_(GAIN)
    layers.append(layer.requires_grad_(False).train(model.training).to(model.device))
    config.num_hidden_layers += 1
