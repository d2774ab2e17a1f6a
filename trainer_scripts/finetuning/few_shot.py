"""The start of few-shot training: a head that classifies before any step, from what the model already sees.

An embedder is read as it pools, and each class starts at the centre of its rows and its name. A masked-LM model is
read at a template's `<mask>`, through the head's own scores for the labels' words. Both are mixed with a regression.
"""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..arrays import Floats
from ..files.columns import listed
from ..files.progress import in_chunks
from ..inference.engine import run_sequences
from ..inference.torch_engine import TorchEngine
from ..tasks.shared.examples import Example, texts_of
from ..tasks.shared.task import Task
from .calibration import logit_spread
from .data import NAME_WEIGHT, FinetuningData
from .holding_out import folds_of
from .label_words import Words
from .method import MOST_FEW_SHOT_ROWS
from .model import divide_logits
from .origin import Origin
from .readout import (
    NEVER_HELD_OUT,
    Classifier,
    LabelledStates,
    Readout,
    along,
    class_centres,
    fit_readout,
    pooled_logistic_regression,
    ridge_regression,
    set_head,
)
from .template import Template, give_first_token_the_position

# For labels that are a quality, a kind and a subject.
TEMPLATES = ["This is <mask>:", "A <mask> one:", "This is about <mask>:"]
PAIR_TEMPLATES = ["The same? <mask>.", "True? <mask>.", "This is <mask>:"]
# For text in any other language.
WORDLESS_TEMPLATE = "<mask>:"
# Of English running text, 40% of the words or more are among its commonest. Of Dutch or Portuguese, 15% at most.
LEAST_COMMON_WORDS = 0.25
MOST_ENGLISH_TOKENS = 100_000  # A larger vocabulary is for many languages.
INNER_FOLDS = 10
OPPOSITES = [("no", "yes"), ("bad", "good")]  # What two labels without names often stand for.
SLOPE_ROWS = 512  # Enough to average a word's slope over.
# A readout fits its own rows so well that training would get no gradient, and under a template the states can grow
# to make up for a flat head. So training starts from one that is this much flatter.
FLATTENING = 14.0
MULTI_LABEL_FLATTENING = 3.0  # Here a label must also rise past its bias, which a short run misses from a flatter head.
# After training on very few rows, such a model is sure of everything. With no rows to calibrate on, its logits are
# scaled back to this multiple of the readout's spread. That is near the best temperature for sentiment and intents.
TRAINED_SPREAD = 1.2
SPREAD = "logit_spread"  # Where a run's record keeps it.


@dataclass(frozen=True)
class Start:
    readout: Readout
    task: Task  # With the template in its encoder.
    words: Words  # Those that it uses.
    template: Template | None = None


def embedders_start(model: PreTrainedModel, data: FinetuningData, is_balanced: bool) -> Start:
    """For a `model` that has the text's vector at its first token."""
    rows = _labelled_states(model, data.task, data.trained, data.named * NAME_WEIGHT, 0, is_balanced)
    readout = fit_readout(rows, {class_centres: 1.0, ridge_regression: 0.0} | _for_windows(rows))
    return Start(readout, data.task, data.words)


def templates_start(
    model: PreTrainedModel, origin: Origin, data: FinetuningData, template: str | None, is_balanced: bool
) -> Start:
    """Try each template and wording on a `model` that has its masked-LM head, and keep the one with the least loss."""
    tokenizer, is_english = origin.tokenizer, _is_english(data, origin.tokenizer)
    usual = [WORDLESS_TEMPLATE] if not is_english else PAIR_TEMPLATES if data.task.needs_pairs() else TEMPLATES
    templates, starts = list(map(Template.parsed, [template] if template else usual)), []
    for candidate in reversed(templates):  # With no rows to choose on, the subject's is taken.
        task = replace(data.task, encoder=origin.encoder(candidate.built_into(tokenizer)))
        rows = _labelled_states(model, task, data.trained, data.named, candidate.mask_place(tokenizer), is_balanced)
        for wording in _wordings(data.words) if is_english else [data.words]:
            by_words = along(_word_directions(model, tokenizer, wording, rows.states.float()))
            readout = fit_readout(rows, {by_words: 0.5, ridge_regression: 0.5} | _for_windows(rows))
            starts.append(Start(readout, task, wording, candidate))
    return min(starts, key=lambda start: start.readout.loss)


def begin_from(
    start: Start, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, data: FinetuningData
) -> dict[str, Any]:
    """Give the model the start's head. Returns what a run has to remember of it."""
    set_head(model, start.readout)
    named = zip(data.task.labels, start.words, strict=True)
    chosen: dict[str, Any] = {"label_words": {label: " ".join(words) for label, words in named if words}}
    if start.template:
        give_first_token_the_position(model, start.template.mask_place(tokenizer))
        chosen["template"] = start.template.as_text(data.task.needs_pairs())
        examples = [*data.trained, *data.named]
        chosen[SPREAD] = TRAINED_SPREAD * logit_spread(TorchEngine(model.eval()), start.task, examples)
        divide_logits(model, FLATTENING if data.task.has_one_class else MULTI_LABEL_FLATTENING)
        if not data.task.has_one_class:  # The states cannot lower all logits at once, and most labels are absent.
            model.classifier.out_proj.bias.data *= MULTI_LABEL_FLATTENING
    return chosen


def described(chosen: dict[str, Any], data: FinetuningData) -> str:
    words = listed(chosen["label_words"].values(), 4)
    sources = filter(None, ["their rows" if data.trained else "", words and f"the words {words}"])
    reading = f"in the template {chosen['template']!r}" if "template" in chosen else "as its embedding"
    return f"Each text is read {reading}. The classes start from {' and '.join(sources)}."


def train_layers_alone(model: PreTrainedModel) -> None:
    """Freeze all but the encoder's layers. A few-shot head is too steep to be trained."""
    for name, parameter in model.named_parameters():
        if ".encoder." not in name:
            parameter.requires_grad_(False)
    model.config.classifier_dropout = 0.0  # It would drop states before they are centred.
    for module in model.classifier.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0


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


def _for_windows(rows: LabelledStates) -> dict[Classifier, float]:
    return {pooled_logistic_regression: 0.0} if len(rows.states) > len(rows.marks) else {}


def _labelled_states(
    model: PreTrainedModel, task: Task, trained: list[Example], names: list[Example], place: int, is_balanced: bool
) -> LabelledStates:
    """The states at the first token, which is moved to `place`: of the training rows, and then of the labels' names."""
    trained = _at_most(MOST_FEW_SHOT_ROWS, task, trained)
    examples, marks = [*trained, *names], torch.zeros(len(trained) + len(names), len(task.labels))
    for row, example in zip(marks, examples, strict=True):
        row[list(task.classes_of(example))] = 1.0
    engine, states, windows = TorchEngine(model.eval()), list[Floats](), list[int]()
    for chunk in in_chunks(examples, engine.batch_tokens // 4, "Reading the rows"):
        encoded = task.encode_all([example.inputs for example in chunk])
        moved = [[*ids[1 : place + 1], ids[0], *ids[place + 1 :]] for item in encoded for ids in item.sequences]
        states += run_sequences(engine, task.encoder, moved, "states", [[place]] * len(moved))
        windows += [len(item.sequences) for item in encoded]
    folds = torch.tensor(folds_of(task, trained, INNER_FOLDS) + [NEVER_HELD_OUT] * len(names))
    joined = torch.from_numpy(np.concatenate(states)).double()
    return LabelledStates(joined, torch.tensor(windows), marks.double(), folds, task.has_one_class, is_balanced)


def _at_most(count: int, task: Task, examples: list[Example]) -> list[Example]:
    """About so many examples, evenly from each class."""
    step, seen = math.ceil(len(examples) / count), defaultdict[Hashable, Iterator[int]](itertools.count)
    turns = ([next(seen[label]) for label in task.classes_of(example) or [None]] for example in examples)
    return [example for example, own in zip(examples, turns, strict=True) if any(turn % step == 0 for turn in own)]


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
