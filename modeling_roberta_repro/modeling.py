"""The encoder and its five heads, as Transformers models.

They share a file because Transformers copies the saved class's file, with all that it imports,
into a checkpoint, and any head should load from there.

Shapes: S = sequences, L = padded length, T = real tokens laid end to end, D = hidden size, C = choices.
"""

import os
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, initialization
from transformers.modeling_outputs import (
    BaseModelOutputWithPoolingAndCrossAttentions,
    MaskedLMOutput,
    MultipleChoiceModelOutput,
    QuestionAnsweringModelOutput,
    SequenceClassifierOutput,
    TokenClassifierOutput,
)
from transformers.utils import ModelOutput

from .capabilities import is_hooked
from .configuration import RobertaReproConfig, check_config
from .freezing import freeze, is_frozen
from .frozen_linear import refuse_frozen
from .inputs import check_extra_arguments, check_given_positions, check_shape, logger, padded_input
from .kernels import lay_out
from .layers import ClassificationHead, Embeddings, Encoder, LanguageModelHead, Pooler, call_with, classifier_dropout
from .losses import IGNORED, boundary_loss, class_loss, sequence_loss, target_loss
from .padding import Selection, first_tokens, real_tokens, take_columns

AUTO_CLASSES = {
    "AutoModel": "RobertaReproModel",
    "AutoModelForMaskedLM": "RobertaReproForMaskedLM",
    "AutoModelForSequenceClassification": "RobertaReproForSequenceClassification",
    "AutoModelForTokenClassification": "RobertaReproForTokenClassification",
    "AutoModelForQuestionAnswering": "RobertaReproForQuestionAnswering",
    "AutoModelForMultipleChoice": "RobertaReproForMultipleChoice",
}


class RobertaReproPreTrainedModel(PreTrainedModel):
    config: RobertaReproConfig
    base_model_prefix = "roberta"
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _no_split_modules = ["Embeddings", "EncoderLayer"]
    # Official checkpoints hold these whether or not the loaded head uses them.
    _keys_to_ignore_on_load_unexpected = [r"embeddings\.position_ids$", r"(^|\.)pooler\.", r"^lm_head\."]

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, LanguageModelHead):
            initialization.zeros_(module.bias)

    def freeze_for_inference(self, precision: str = "fp32") -> Self:
        """Repack the encoder's weights, in place, for the fastest inference in "fp32", "bf16" or "int8".

        There is no way back: a frozen model cannot be trained, saved, copied, compiled or moved.
        """
        freeze(self, precision)
        return self

    def train(self, mode: bool = True) -> Self:
        if mode and is_frozen(self):
            refuse_frozen("be trained")
        return super().train(mode)

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Self:
        """Every change of device or dtype comes through here."""
        if is_frozen(self):
            before = next(self.parameters()).new_empty(0)
            if ((after := fn(before)).device, after.dtype) != (before.device, before.dtype):
                refuse_frozen("change its device or dtype")
        return super()._apply(fn, *args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        if is_frozen(self):
            refuse_frozen("take new weights")
        super()._load_from_state_dict(*args, **kwargs)

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        if is_frozen(self):
            refuse_frozen("be saved")
        if self._auto_class is not None:
            # Left alone, Transformers would list only the head that is being saved.
            self.config.auto_map = {
                "AutoConfig": "configuration.RobertaReproConfig",
                **{auto_class: f"modeling.{name}" for auto_class, name in AUTO_CLASSES.items()},
            }
        super().save_pretrained(save_directory, *args, **kwargs)

    def _new_encoder(self, add_pooling_layer: bool = False) -> "RobertaReproModel":
        return RobertaReproModel(self.config, add_pooling_layer)

    def _encode(
        self,
        input_ids: Tensor | None,
        attention_mask: Tensor | None,
        token_type_ids: Tensor | None,
        position_ids: Tensor | None,
        inputs_embeds: Tensor | None,
        options: dict[str, Any],
        read: Tensor | None = None,
    ) -> tuple[BaseModelOutputWithPoolingAndCrossAttentions, dict[str, Any]]:
        """Run the encoder for a head. Also returns the outputs that every head passes on."""
        encoded = self.roberta(
            input_ids,
            attention_mask=attention_mask,
            token_type_ids=token_type_ids,
            position_ids=position_ids,
            inputs_embeds=inputs_embeds,
            **{**options, "return_dict": True, "_read": read},
        )
        return encoded, {"hidden_states": encoded.hidden_states, "attentions": encoded.attentions}

    def _option(self, name: str, options: dict[str, Any]) -> bool:
        given = options.get(name)
        return bool(getattr(self.config, name) if given is None else given)

    def _returned(self, output: ModelOutput, options: dict[str, Any]) -> Any:
        return output if self._option("return_dict", options) else output.to_tuple()


class RobertaReproModel(RobertaReproPreTrainedModel):
    """The encoder. Hidden states are zero at padding, which is never computed."""

    _auto_class: str | None = "AutoModel"

    def __init__(self, config: PreTrainedConfig, add_pooling_layer: bool = True) -> None:
        check_config(config)
        super().__init__(config)
        self.embeddings = Embeddings(config)
        self.encoder = Encoder(config)
        self.pooler = Pooler(config) if add_pooling_layer else None
        self.post_init()

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        info_wanted = kwargs.pop("output_loading_info", False)
        model, info = super().from_pretrained(pretrained_model_name_or_path, *args, output_loading_info=True, **kwargs)
        if any(key.startswith("pooler.") for key in info["missing_keys"]):
            logger.warning(
                f"{pretrained_model_name_or_path} holds no pooler, so pooler_output is random until you train it. "
                "Use last_hidden_state, and pass add_pooling_layer=False to leave the pooler out."
            )
        return (model, info) if info_wanted else model

    def get_input_embeddings(self) -> nn.Module:
        return self.embeddings.word_embeddings

    def set_input_embeddings(self, value: Any) -> None:
        self.embeddings.word_embeddings = value

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPoolingAndCrossAttentions:
        check_extra_arguments(kwargs)
        padded = padded_input(input_ids, inputs_embeds, attention_mask)
        if position_ids is not None:
            check_given_positions(position_ids, attention_mask, self.config)
        states: list[Tensor] | None = [] if self._option("output_hidden_states", kwargs) else None
        maps: list[Tensor] | None = [] if self._option("output_attentions", kwargs) else None
        explicit = maps is not None or self.config._attn_implementation == "eager"
        layout = lay_out(attention_mask, padded, explicit)
        computed, rows = self._last_layer_rows(kwargs.get("_read") if states is None else None, layout.tokens)

        inputs = (input_ids, token_type_ids, position_ids, inputs_embeds)
        hidden = call_with(layout.kernels, self.embeddings, *inputs, layout.tokens)  # [T, D]
        hidden = computed.scatter(self.encoder(hidden, layout, rows, states, maps))  # [S, L, D]

        pooled = (
            None if self.pooler is None else self.pooler(take_columns(hidden, first_tokens(attention_mask, padded)))
        )
        output = BaseModelOutputWithPoolingAndCrossAttentions(
            last_hidden_state=hidden,
            pooler_output=pooled,
            hidden_states=None if states is None else (*map(layout.tokens.scatter, states), hidden),
            attentions=None if maps is None else tuple(maps),
            cross_attentions=None if maps is None else (),  # As in stock, so that tuples are equally long.
        )
        return self._returned(output, kwargs)

    def _last_layer_rows(self, read: Tensor | None, tokens: Selection) -> tuple[Selection, Tensor | None]:
        """Narrow the last layer to the positions [S, L] that a head will `read`, unless a hook is watching."""
        if read is None or not self.encoder.layer:
            return tokens, None
        wanted = Selection.of(read if tokens.chosen is None else read & tokens.chosen, read)
        watchers: list[nn.Module] = [self, self.encoder, *self.encoder.layer[-1].modules()]
        if wanted.index is None or any(map(is_hooked, watchers)):
            return tokens, None
        return wanted, tokens.gather(read).nonzero().squeeze(1)


class RobertaReproForMaskedLM(RobertaReproPreTrainedModel):
    """Predicts the tokens at masked positions. `labels` is -100 wherever there is nothing to predict."""

    _auto_class: str | None = "AutoModelForMaskedLM"
    _tied_weights_keys = {
        "lm_head.decoder.weight": "roberta.embeddings.word_embeddings.weight",
        "lm_head.decoder.bias": "lm_head.bias",
    }

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config)
        self.roberta = self._new_encoder()
        self.lm_head = LanguageModelHead(config)
        self.post_init()

    def get_output_embeddings(self) -> nn.Module:
        return self.lm_head.decoder

    def set_output_embeddings(self, new_embeddings: Any) -> None:
        self.lm_head.decoder = new_embeddings
        if (bias := new_embeddings.bias) is not None:
            # The second name has to follow, or a resized model would save a bias of the old size.
            self.lm_head.bias = bias if self.config.tie_word_embeddings else nn.Parameter(bias.detach().clone())

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        encoder_hidden_states: Tensor | None = None,
        encoder_attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        **kwargs: Any,
    ) -> MaskedLMOutput:
        check_extra_arguments(
            {"encoder_hidden_states": encoder_hidden_states, "encoder_attention_mask": encoder_attention_mask}
        )
        inputs = (input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds)
        padded, real = padded_input(input_ids, inputs_embeds, attention_mask), real_tokens(attention_mask)
        count = kwargs.get("num_items_in_batch")
        labels = _token_labels(labels, real, padded)
        # A tuple without logits would shift its other items, so tuples always have them.
        sparse = self.training and getattr(self.config, "sparse_prediction", False)
        if labels is not None and kwargs.pop("_loss_only", sparse and self._option("return_dict", kwargs)):
            is_target = labels != IGNORED
            targets = Selection.of(is_target, padded)
            encoded, extras = self._encode(*inputs, kwargs, read=is_target)
            rows = targets.gather(encoded[0])
            return MaskedLMOutput(loss=target_loss(self.lm_head, rows, targets.gather(labels), count), **extras)

        encoded, extras = self._encode(*inputs, kwargs)
        tokens = Selection.of(real, padded)
        logits = self.lm_head(tokens.gather(encoded[0]))  # [T, vocabulary]
        loss = None if labels is None else class_loss(logits, tokens.gather(labels), count)
        return self._returned(MaskedLMOutput(loss=loss, logits=tokens.scatter(logits), **extras), kwargs)


class RobertaReproForSequenceClassification(RobertaReproPreTrainedModel):
    """Classifies or scores a text from its `<s>` token."""

    _auto_class: str | None = "AutoModelForSequenceClassification"

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config)
        self.num_labels = config.num_labels
        self.roberta = self._new_encoder()
        self.classifier = ClassificationHead(config)
        self.post_init()

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        **kwargs: Any,
    ) -> SequenceClassifierOutput:
        padded = padded_input(input_ids, inputs_embeds, attention_mask)
        first = first_tokens(attention_mask, padded)
        inputs = (input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds)
        # Users swap in heads of their own, which may pool over every token.
        reads_first = isinstance(getattr(self.classifier, "original_module", self.classifier), ClassificationHead)
        encoded, extras = self._encode(*inputs, kwargs, read=_marked(first, padded) if reads_first else None)
        logits = self.classifier(take_columns(encoded[0], first)[:, None] if reads_first else encoded[0])
        loss = None if labels is None else sequence_loss(logits, labels, self.config, kwargs.get("num_items_in_batch"))
        return self._returned(SequenceClassifierOutput(loss=loss, logits=logits, **extras), kwargs)


class RobertaReproForTokenClassification(RobertaReproPreTrainedModel):
    """Tags every token."""

    _auto_class: str | None = "AutoModelForTokenClassification"

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config)
        self.num_labels = config.num_labels
        self.roberta = self._new_encoder()
        self.dropout = classifier_dropout(config)
        self.classifier = nn.Linear(config.hidden_size, config.num_labels)
        self.post_init()

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        **kwargs: Any,
    ) -> TokenClassifierOutput:
        encoded, extras = self._encode(input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds, kwargs)
        logits = self.classifier(self.dropout(encoded[0]))  # [S, L, labels]
        labels = _token_labels(labels, real_tokens(attention_mask), logits)
        loss = None if labels is None else class_loss(logits.flatten(0, 1), labels, kwargs.get("num_items_in_batch"))
        return self._returned(TokenClassifierOutput(loss=loss, logits=logits, **extras), kwargs)


class RobertaReproForQuestionAnswering(RobertaReproPreTrainedModel):
    """Scores every token as the start and as the end of an answer. Padding can be neither."""

    _auto_class: str | None = "AutoModelForQuestionAnswering"

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config)
        self.num_labels = config.num_labels
        self.roberta = self._new_encoder()
        self.qa_outputs = nn.Linear(config.hidden_size, config.num_labels)
        self.post_init()

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        start_positions: Tensor | None = None,
        end_positions: Tensor | None = None,
        **kwargs: Any,
    ) -> QuestionAnsweringModelOutput:
        encoded, extras = self._encode(input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds, kwargs)
        logits = self.qa_outputs(encoded[0])  # [S, L, 2]
        if (real := real_tokens(attention_mask)) is not None:
            logits = logits.masked_fill(~real[:, :, None].to(logits.device), torch.finfo(logits.dtype).min)
        start, end = (side.contiguous() for side in logits.unbind(-1))
        loss = None
        if start_positions is not None and end_positions is not None:
            # `Trainer` counts only `labels`, so it sends no count here and divides this mean itself.
            first = first_tokens(attention_mask, logits)
            loss = (
                boundary_loss(start, start_positions, real, first) + boundary_loss(end, end_positions, real, first)
            ) / 2
        output = QuestionAnsweringModelOutput(loss=loss, start_logits=start, end_logits=end, **extras)
        return self._returned(output, kwargs)


class RobertaReproForMultipleChoice(RobertaReproPreTrainedModel):
    """Picks one of C texts. Inputs are [S, C, L], and the arguments come in stock's order for this head."""

    _auto_class: str | None = "AutoModelForMultipleChoice"

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config)
        self.roberta = self._new_encoder(add_pooling_layer=True)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)
        self.classifier = nn.Linear(config.hidden_size, 1)
        self.post_init()

    def forward(
        self,
        input_ids: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        **kwargs: Any,
    ) -> MultipleChoiceModelOutput:
        if input_ids is not None and input_ids.ndim != 3:
            raise ValueError(
                f"input_ids has shape {tuple(input_ids.shape)}, but multiple choice needs (questions, choices, "
                "tokens). Stack each question's choices, as DataCollatorForMultipleChoice does."
            )
        ids, mask, types, positions = (
            None if x is None else x.flatten(0, -2) for x in (input_ids, attention_mask, token_type_ids, position_ids)
        )
        embeds = None if inputs_embeds is None else inputs_embeds.flatten(0, 1)
        padded = padded_input(ids, embeds, mask)  # [S * C, L]
        read = _marked(first_tokens(mask, padded), padded)
        encoded, extras = self._encode(ids, mask, types, positions, embeds, kwargs, read)
        choices = next(x for x in (input_ids, inputs_embeds) if x is not None).shape[1]
        logits = self.classifier(self.dropout(encoded.pooler_output)).view(-1, choices)
        loss = None if labels is None else class_loss(logits, labels, kwargs.get("num_items_in_batch"))
        return self._returned(MultipleChoiceModelOutput(loss=loss, logits=logits, **extras), kwargs)


def _token_labels(labels: Tensor | None, real: Tensor | None, padded: Tensor) -> Tensor | None:
    """Labels [S, L], with those on padding set to be ignored."""
    if labels is None:
        return None
    if labels.ndim == 1 and len(labels) == padded.shape[0] * padded.shape[1]:
        labels = labels.view(padded.shape[:2])
    check_shape("labels", labels, padded)
    labels = labels.to(padded.device)
    return labels if real is None else labels.masked_fill(~real.to(labels.device), IGNORED)


def _marked(columns: Tensor, padded: Tensor) -> Tensor:
    """[S] -> [S, L] bool, true at each sequence's column."""
    return torch.arange(padded.shape[1], device=columns.device) == columns[:, None]
