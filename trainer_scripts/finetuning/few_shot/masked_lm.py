"""Few-shot training of a masked-LM model. It is read at a template's `<mask>`, by its scores for the labels' words."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ...checkpoints.loading import load_model
from ...inference.torch_engine import TorchEngine
from ...tasks.shared.examples import texts_of
from ...tasks.shared.label_words import Words
from ...tasks.shared.task import Task
from ..data import FinetuningData
from ..method import Found, Start
from ..model import divide_logits
from ..scoring import logit_spread
from .method import FewShot, labelled_states, words_by_label
from .readout import Readout, along, fit_readout, ridge_regression, set_head
from .template import Template, give_first_token_the_position

# For labels that are a quality, a kind and a subject.
TEMPLATES = ["This is <mask>:", "A <mask> one:", "This is about <mask>:"]
PAIR_TEMPLATES = ["The same? <mask>.", "True? <mask>.", "This is <mask>:"]
# For text in any other language.
WORDLESS_TEMPLATE = "<mask>:"
# Of English running text, 40% of the words or more are among its commonest. Of Dutch or Portuguese, 15% at most.
LEAST_COMMON_WORDS = 0.25
MOST_ENGLISH_TOKENS = 100_000  # A larger vocabulary is for many languages.
OPPOSITES = [("no", "yes"), ("bad", "good")]  # What two labels without names often stand for.
SLOPE_ROWS = 512  # Enough to average a word's slope over.
# A readout fits its own rows so well that training would get no gradient, and under a template the states can grow
# to make up for a flat head. So training starts from one that is this much flatter.
FLATTENING = 14.0
MULTI_LABEL_FLATTENING = 3.0  # Here a label must also rise past its bias, which a short run misses from a flatter head.
# After training on very few rows, such a model is sure of everything. Unless it is calibrated, its logits are
# scaled back to this multiple of the readout's spread. That is near the best temperature for sentiment and intents.
TRAINED_SPREAD = 1.2


class Candidate(NamedTuple):
    template: Template
    words: Words
    readout: Readout


class FromMaskedLM(FewShot):
    def fit_start(self, start: Start, found: Found | None) -> Start:
        model, data = start.model.to(self.run.device), start.data
        if not found:
            found = self._set_head(model, data, self.run.processes.on_first(lambda: self._best_candidate(data)))
        template = Template.parsed(found["template"])
        data = replace(data, task=self._task_with(template, data.task))
        return Start(model, template.built_into(start.tokenizer), data, found)

    def reading(self, found: Found) -> str:
        return f"in the template {found['template']!r}"

    def _best_candidate(self, data: FinetuningData) -> Candidate:
        """Fit a head under each template and wording, and keep the one with the least loss."""
        model = load_model(self.settings.model, "ForMaskedLM", dtype=torch.float32)
        model.requires_grad_(False).to(self.run.device)
        tokenizer, is_english = self.origin.tokenizer, _is_english(data, self.origin.tokenizer)
        usual = [WORDLESS_TEMPLATE] if not is_english else PAIR_TEMPLATES if data.task.needs_pairs() else TEMPLATES
        templates = [self.settings.template] if self.settings.template else usual
        candidates = []
        for template in map(Template.parsed, reversed(templates)):  # With no rows all losses are 0, and the last wins.
            task, place = self._task_with(template, data.task), template.mask_place(tokenizer)
            # A name is one row here, and not two as for an embedder: its words give the head a direction besides.
            rows = labelled_states(model, task, data.trained, data.names, place)
            for words in _wordings(self.words) if is_english else [self.words]:
                by_words = along(_word_directions(model, tokenizer, words, rows.states.float()))
                candidates.append(Candidate(template, words, fit_readout(rows, {by_words: 0.5, ridge_regression: 0.5})))
        return min(candidates, key=lambda candidate: candidate.readout.loss)

    def _set_head(self, model: PreTrainedModel, data: FinetuningData, best: Candidate) -> Found:
        task = self._task_with(best.template, data.task)
        set_head(model, best.readout)
        give_first_token_the_position(model, best.template.mask_place(self.origin.tokenizer))
        spread = logit_spread(TorchEngine(model.eval()), task, data)
        divide_logits(model, FLATTENING if task.has_one_class else MULTI_LABEL_FLATTENING)
        if not task.has_one_class:  # The states cannot lower all logits at once, and most labels are absent.
            model.classifier.out_proj.bias.data *= MULTI_LABEL_FLATTENING
        return {
            "label_words": words_by_label(task, best.words),
            "template": best.template.as_text(task.needs_pairs()),
            "logit_spread": TRAINED_SPREAD * spread,
        }

    def _task_with(self, template: Template, task: Task) -> Task:
        return replace(task, encoder=self.origin.encoder(template.built_into(self.origin.tokenizer)))


def _is_english(data: FinetuningData, tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether the rows are in English or, with none to tell by, whether the model is for English alone."""
    if not data.trained:
        words = re.findall(r"\w+", " ".join(TEMPLATES).replace("<mask>", ""))
        return len(tokenizer) < MOST_ENGLISH_TOKENS and len(tokenizer.tokenize(" ".join(words))) == len(words)
    texts = (text[:1000].lower() for example in data.trained for text in texts_of(example.inputs))
    words = [word for text in texts for word in re.findall(r"[^\W\d_]{2,}", text)]
    return sum(word in ENGLISH_STOP_WORDS for word in words) > LEAST_COMMON_WORDS * len(words)


def _wordings(words: Words) -> Iterator[Words]:
    yield words
    if len(words) == 2 and not any(words):
        yield from ([[first], [second]] for pair in OPPOSITES for first, second in (pair, pair[::-1]))


def _word_directions(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, words: Words, states: Tensor
) -> Tensor:
    """The mean slope of each class's logit under the masked-LM head. A name of several tokens has their mean vector."""
    table, directions = model.lm_head.decoder.weight.detach(), torch.zeros(len(words), states.shape[1])
    if named := [number for number, own in enumerate(words) if own]:
        spellings = [" " + " ".join(words[number]) for number in named]
        vectors = torch.stack(
            [table[ids].mean(0) for ids in tokenizer(spellings, add_special_tokens=False)["input_ids"]]
        )
        vectors = functional.normalize(vectors - (vectors if len(named) > 1 else table).mean(0))
        rows = states.detach()[:: math.ceil(len(states) / SLOPE_ROWS)].to(table.device).requires_grad_()
        features = model.lm_head.transform(rows).mean(0)
        slopes = [torch.autograd.grad(features, rows, vector, retain_graph=True)[0].sum(0) for vector in vectors]
        directions[named] = torch.stack(slopes).cpu()
    return directions
