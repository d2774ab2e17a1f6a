"""What a model that is trained for a task takes over from the one that it starts from."""

from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from modeling_roberta_repro.families import is_bert
from tokenization.built_in import lower_casing, surrounding

from ..checkpoints.description import Description
from ..tasks.shared.encoding import TextEncoder

HEAD_MODULES = ("classifier", "qa_outputs", "pooler")


def with_text_settings(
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


def draw_new_head(model: PreTrainedModel, start: Description) -> None:
    """Give the head random weights. A pooler was pretrained and stays, unless few-shot training has replaced it."""
    for path, module in model.named_modules():
        is_pooler = "pooler" in path or (is_bert(model.config) and path == "classifier.dense")
        if isinstance(module, nn.Linear) and is_of_head(path) and (start.provenance.has_fixed_head or not is_pooler):
            nn.init.normal_(module.weight, std=model.config.initializer_range)
            nn.init.zeros_(module.bias)


def is_of_head(key: str) -> bool:
    return not set(HEAD_MODULES).isdisjoint(key.split("."))


def drop_pooling_layer(model: PreTrainedModel) -> None:
    """It gives every token the same state, which serves only the head that it was made for."""
    del model.base_model.encoder.layer[-1]
    model.config.num_hidden_layers -= 1
