"""The model that a run starts from, and what the run keeps of it."""

import logging
from dataclasses import dataclass, replace
from typing import Self

from transformers import PreTrainedTokenizerBase

from tokenization.built_in import lower_casing, surrounding
from tokenization.errors import InputError
from tokenization.tokenizer_files import load_tokenizer

from ..checkpoints.config import longest_sequence
from ..checkpoints.description import Description, Reading
from ..tasks.shared.encoding import TextEncoder
from ..tasks.shared.examples import Example, fingerprint, group_of
from ..tasks.shared.registry import load_task
from ..tasks.shared.task import Task

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Origin:
    model: Description
    earlier: Task | None  # The task of its head, if that is the run's task and so may be trained further.
    reading: Reading  # That of the new model. All else is built into its `tokenizer`.
    tokenizer: PreTrainedTokenizerBase
    has_pooling_layer: bool
    has_fixed_head: bool
    keeps_head: bool = False  # Whether the run goes on from the head of `earlier`. The rows' labels decide that.

    @classmethod
    def of(cls, model: Description, kind: type[Task], max_length: int | None, wants_head: bool) -> Self:
        earlier, provenance = _task_of(model, kind) if wants_head else None, model.provenance
        if provenance.has_template and kind.long_texts != "pooled":
            raise InputError(f"{model.name} puts a few-shot template around its texts. Start from a pretrained model.")
        reading = Reading(provenance.rules if earlier else "ours", has_template=provenance.has_template)
        max_length = max_length or (earlier.encoder.max_length if earlier else None)
        tokenizer = tokenizer_for(model, max_length, adds_space=kind.read_by.takes_words and reading.rules != "library")
        tokenizer = _with_text_settings(tokenizer, model, with_prompt=kind.long_texts == "pooled")
        return cls(model, earlier, reading, tokenizer, provenance.pooling_layer is not None, provenance.has_fixed_head)

    @property
    def keeps_fixed_head(self) -> bool:
        return self.keeps_head and self.has_fixed_head

    def encoder(self, with_template: PreTrainedTokenizerBase | None = None) -> TextEncoder:
        if with_template is None:
            return TextEncoder(self.tokenizer, self.model.config, self.reading)
        return TextEncoder(with_template, self.model.config, replace(self.reading, has_template=True))

    def unlearned(self, examples: list[Example]) -> list[Example]:
        """The examples that it was not trained on, nor on any that is held out with them. Only those can be scored."""
        if self.model.has_unrecorded_rows:
            return []
        if not (learned := self.model.training_rows):
            return examples
        groups = {group_of(example) for example in examples if fingerprint(example.inputs) in learned}
        return [example for example in examples if group_of(example) not in groups]

    def keeping_head(self, keeps_head: bool, wants_head: bool) -> Self:
        if not keeps_head and self.model.has_task_weights:
            why = (
                "is for another task, or for none of these labels" if wants_head else "is not kept by few-shot training"
            )
            log.warning(f"the head of {self.model.name} {why}. A new one takes its place.")
        return replace(self, keeps_head=keeps_head)


def _task_of(model: Description, kind: type[Task]) -> Task | None:
    try:
        task = load_task(model)
    except InputError:
        return None
    return task if type(task) is kind else None


def tokenizer_for(model: Description, asked: int | None, adds_space: bool) -> PreTrainedTokenizerBase:
    if (asked or 0) > (limit := longest_sequence(model.config)):
        raise InputError(f"Inputs of {asked} tokens do not fit {model.name}. Use `max_length` {limit}.")
    # Every word is tagged with a space before it. Pipelines should give the first word one too.
    tokenizer = load_tokenizer(model.name, **({"add_prefix_space": True} if adds_space else {}))
    tokenizer.model_max_length = asked or min(limit, tokenizer.model_max_length)
    return tokenizer


def _with_text_settings(
    tokenizer: PreTrainedTokenizerBase, model: Description, with_prompt: bool
) -> PreTrainedTokenizerBase:
    """The tokenizer, doing by itself what sentence-transformers does to a text for this model."""
    settings = model.reading.text
    if settings.lower_case:
        tokenizer = lower_casing(tokenizer)
    if with_prompt and settings.prompt:
        own = TextEncoder.of(model)
        before, between, after = own.around_two
        prompt = own.encode(settings.prompt.removesuffix(" ")).ids  # That space belongs to the text's first word.
        around = [before + prompt, between, after]
        tokenizer = surrounding(tokenizer, around, own.has_token_types, follows_space=settings.prompt.endswith(" "))
    return tokenizer
