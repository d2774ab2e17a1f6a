"""Few-shot training of a sentence embedder. Each class starts at the centre of its rows and its name."""

import logging
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedModel

from modeling_roberta_repro.layers import EncoderLayer

from ...arrays import Floats
from ...inference.embedder import Embedder
from ...labelling.guessing import guessed_labels
from ...tasks.shared.examples import Example, fingerprint
from ...tasks.shared.label_words import NAME_WEIGHT
from ..data import FinetuningData
from ..method import Found, Start
from .method import FewShot, labelled_states, words_by_label
from .readout import Readout, class_centres, fit_readout, ridge_regression, set_head

log = logging.getLogger(__name__)

FEW_ROWS_A_CLASS = 2  # Beside so many labels, guessed ones add next to nothing.
MOST_UNLABELLED = 10_000
GAIN = 512.0  # Of the mean over the residual. States of up to 100 stay within fp16's range.


class FromEmbedder(FewShot):
    def fit_start(self, start: Start, found: Found | None) -> Start:
        if self._takes_mean:
            add_pooling_layer(start.model)
        start.model.to(self.run.device)
        data = start.data
        guesses = found.get("guesses", []) if found else self.run.processes.on_first(lambda: self._guesses(data))
        guessed = [replace(data.unlabelled[row], target=number) for row, number in guesses]
        start = replace(start, data=replace(data, guessed=guessed))
        if not found:
            set_head(start.model, self.run.processes.on_first(lambda: self._readout(start)))
            found = {"label_words": words_by_label(data.task, self.words)} | ({"guesses": guesses} if guesses else {})
        return replace(start, found=found)

    def explain_unlabelled(self, data: FinetuningData, found: Found) -> None:
        if guesses := found.get("guesses"):
            log.info(f"{len(guesses):,} of the rows without a label are trained on too, with guessed labels.")
        elif data.unlabelled:
            cause = "they form no clusters around the classes" if _has_few_labels(data) else "the labels are enough"
            log.info(f"The rows without a label are not used, since {cause}.")

    def reading(self, found: Found) -> str:
        return "as the mean of its tokens" if self._takes_mean else "at its first token"

    @property
    def _takes_mean(self) -> bool:
        """The mean stands in for any other pooling, which no encoder layer can do. The head stands in for `Dense`."""
        return self.origin.model.poolings != ["cls"]

    def _readout(self, start: Start) -> Readout:
        data = start.data
        rows = labelled_states(start.model, data.task, data.trained, [*data.names * NAME_WEIGHT, *data.guessed], 0)
        return fit_readout(rows, {class_centres: 1.0, ridge_regression: 0.0})

    def _guesses(self, data: FinetuningData) -> list[tuple[int, int]]:
        """Places among the unlabelled rows, each with a class. They rest on no label but those that are trained on."""
        if not (data.unlabelled and _has_few_labels(data)):
            return []
        different = {fingerprint(example.inputs): row for row, example in enumerate(data.unlabelled)}
        rows = [different[key] for key in sorted(different)[:MOST_UNLABELLED]]
        known = [*data.trained, *data.names * NAME_WEIGHT]
        classes = np.array([example.target for example in known], np.intp)
        if len(set(classes)) < len(data.task.labels):  # A fold may take a nameless class's only row.
            return []
        found = guessed_labels(self._vectors([data.unlabelled[row] for row in rows]), self._vectors(known), classes)
        return [(rows[place], number) for place, number in found]

    def _vectors(self, examples: list[Example]) -> Floats:
        """The frozen model's. They are kept, since each fold asks again."""
        texts = [example.inputs[0] for example in examples]
        if new := list(dict.fromkeys(text for text in texts if text not in self._embedded)):
            embedder = Embedder(self.settings.model, device=str(self.run.device), windows=self.settings.windows)
            self._embedded |= zip(new, embedder.embed(new), strict=True)
        return np.stack([self._embedded[text] for text in texts])

    @cached_property
    def _embedded(self) -> dict[str, Floats]:
        return {}


def _has_few_labels(data: FinetuningData) -> bool:
    return len(data.trained) < FEW_ROWS_A_CLASS * len(data.task.labels)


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
