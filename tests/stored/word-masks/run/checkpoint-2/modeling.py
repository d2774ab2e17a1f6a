"""The encoder and its five heads, as Transformers models.

They share a file because Transformers copies the saved class's file, with all that it imports,
into a checkpoint, and any head should load from there.

Shapes: S = sequences, L = padded length, T = real tokens laid end to end, D = hidden size, C = choices.
"""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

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

from .batch import Batch, Inputs, Read
from .capabilities import is_hooked
from .configuration import RobertaReproConfig, check_config
from .encoding import Options, encode, option, read_first, shapes_for
from .freezing import freeze, is_frozen
from .frozen_linear import refuse_frozen
from .inputs import logger, refuse_decoding
from .layers import ClassificationHead, Embeddings, Encoder, LanguageModelHead, Pooler, classifier_dropout
from .losses import choice_loss, class_loss, sequence_loss, span_loss, target_loss
from .padding import Padded, beside
from .remote_code import is_our_code, prepare_to_save
from .shapes import Shapes

# Transformers 5.8 and older fetch only the files that this one names.
if TYPE_CHECKING:
    from .attention import attend_on_cpu  # noqa: F401
    from .attention_functions import attend_with  # noqa: F401
    from .block_attention import BlockAttention  # noqa: F401
    from .cpu_kernels import CpuKernels  # noqa: F401
    from .cuda_kernels import CudaKernels  # noqa: F401
    from .dropout import draw_kept  # noqa: F401
    from .int8_linear import Int8Linear  # noqa: F401
    from .kernels import choose  # noqa: F401
    from .layout import Layout  # noqa: F401
    from .positions import number_positions  # noqa: F401
    from .products import product  # noqa: F401
    from .records import Records  # noqa: F401
    from .vocabulary_loss import VocabularyLoss  # noqa: F401


class RobertaReproPreTrainedModel(PreTrainedModel):
    config: RobertaReproConfig
    base_model_prefix = "roberta"
    _auto_class: str | None = None
    supports_gradient_checkpointing = True
    _supports_sdpa = _supports_flash_attn = _supports_flex_attn = _supports_attention_backend = True
    _no_split_modules = ["Embeddings", "EncoderLayer"]
    # Official checkpoints hold these whether or not the loaded head uses them.
    _keys_to_ignore_on_load_unexpected = [r"embeddings\.position_ids$", r"(^|\.)pooler\.", r"^lm_head\."]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # Like a subclass of stock's, a user's is no remote code until they register it.
        if "_auto_class" not in vars(cls) and cls._auto_class is not None:
            cls._auto_class = None

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, LanguageModelHead):
            initialization.zeros_(module.bias)
        elif isinstance(module, Embeddings):
            initialization.copy_(module.position_ids, torch.arange(module.position_ids.shape[-1])[None])
            initialization.zeros_(module.token_type_ids)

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
        prepare_to_save(self, RobertaReproModel, save_directory, kwargs.get("is_main_process", True))
        super().save_pretrained(save_directory, *args, **kwargs)

    def _get_files_timestamps(self, working_dir: str | os.PathLike[str]) -> dict[str, float]:
        """`push_to_hub=True` uploads what is not listed here, and a subclass has copied the code by then."""
        return {name: at for name, at in super()._get_files_timestamps(working_dir).items() if not is_our_code(name)}

    def _new_encoder(self, add_pooling_layer: bool = False) -> "RobertaReproModel":
        return RobertaReproModel(self.config, add_pooling_layer)

    def _survey(
        self, inputs: Inputs, options: dict[str, Any], labels: Tensor | None, read: Read = None, by_token: bool = False
    ) -> Batch:
        return Batch(inputs, options, self.config.pad_token_id, labels, read, by_token)

    def _encode(
        self, batch: Batch, shapes: Shapes, options: dict[str, Any]
    ) -> tuple[BaseModelOutputWithPoolingAndCrossAttentions, dict[str, Any]]:
        """Run the encoder for a head. Also returns the outputs that every head passes on."""
        input_ids, *others = batch.inputs
        named = dict(zip(Inputs._fields[1:], others, strict=True))
        surveyed = None if is_hooked(self.roberta) else batch  # A hook may write into the inputs.
        private = {"return_dict": True, "_batch": surveyed, "_shapes": shapes}
        encoded = self.roberta(input_ids, **named, **{**options, **private})
        return encoded, {"hidden_states": encoded.hidden_states, "attentions": encoded.attentions}

    def _returned(self, output: ModelOutput, options: dict[str, Any]) -> Any:
        loss = getattr(output, "loss", None)
        if loss is not None and not loss.requires_grad and torch.is_grad_enabled() and is_frozen(self):
            loss.backward = lambda *_, **__: refuse_frozen("give gradients")
        return output if option(self.config, "return_dict", options) else output.to_tuple()


class RobertaReproModel(RobertaReproPreTrainedModel):
    """The encoder. Hidden states are zero at padding, which is never computed."""

    _auto_class: str | None = "AutoModel"

    def __init__(self, config: PreTrainedConfig, add_pooling_layer: bool = True) -> None:
        check_config(config)
        super().__init__(config)
        self.gradient_checkpointing = False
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
        encoder_hidden_states: Tensor | None = None,
        encoder_attention_mask: Tensor | None = None,
        cache: None = None,
        use_cache: bool | None = None,
        **kwargs: Options,
    ) -> BaseModelOutputWithPoolingAndCrossAttentions:
        crossed = {"encoder_hidden_states": encoder_hidden_states, "encoder_attention_mask": encoder_attention_mask}
        refuse_decoding({**kwargs, **crossed, "cache": cache})
        inputs = Inputs(input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds)
        batch, read = kwargs.pop("_batch", None), kwargs.pop("_read", None)
        if batch is None or not batch.is_of(inputs):
            batch = self._survey(inputs, kwargs, None, read)
        shapes = kwargs.pop("_shapes", None) or shapes_for(self)
        # A subclass, like a hook, may read more of the result than the head does.
        is_watched = is_hooked(self) or type(self).forward is not RobertaReproModel.forward
        return self._returned(encode(self, batch, shapes, kwargs, is_watched), kwargs)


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
        **kwargs: Options,
    ) -> MaskedLMOutput:
        refuse_decoding(
            {"encoder_hidden_states": encoder_hidden_states, "encoder_attention_mask": encoder_attention_mask}
        )
        inputs = Inputs(input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds)
        shapes, count = shapes_for(self), kwargs.get("num_items_in_batch")
        # A tuple without logits would shift its other items, so tuples always have them.
        sparse = self.training and getattr(self.config, "sparse_prediction", False)
        sparse = kwargs.pop("_loss_only", sparse and option(self.config, "return_dict", kwargs))
        sparse = sparse and labels is not None and shapes != "stock"
        batch = self._survey(inputs, kwargs, labels, "labelled" if sparse else None, by_token=True)
        encoded, extras = self._encode(batch, shapes, kwargs)

        scored = Padded(batch.padded) if shapes == "stock" else batch.read
        rows, targets = scored.gather(encoded[0]), None if batch.labels is None else scored.gather(batch.labels)
        if sparse and targets is not None and batch.host_labels is not None:
            return MaskedLMOutput(loss=target_loss(self.lm_head, rows, targets, count, batch.host_labels), **extras)
        logits = self.lm_head(rows)
        flat = logits if logits.ndim == 2 else logits.flatten(0, -2)
        loss = None if targets is None else class_loss(flat, targets, count, batch.host_labels)
        output = MaskedLMOutput(loss=loss, logits=None if sparse else scored.scatter(logits), **extras)
        return self._returned(output, kwargs)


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
        **kwargs: Options,
    ) -> SequenceClassifierOutput:
        inputs = Inputs(input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds)
        shapes, count = shapes_for(self, self.classifier), kwargs.get("num_items_in_batch")
        batch = self._survey(
            inputs, kwargs, labels, None if any(map(is_hooked, self.classifier.modules())) else "first"
        )
        encoded, extras = self._encode(batch, shapes, kwargs)
        logits = read_first(self.classifier, encoded[0], batch, shapes)
        loss = None if labels is None else sequence_loss(logits, labels, self.config, count, batch.host_labels)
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
        **kwargs: Options,
    ) -> TokenClassifierOutput:
        inputs = Inputs(input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds)
        batch, count = self._survey(inputs, kwargs, labels, by_token=True), kwargs.get("num_items_in_batch")
        encoded, extras = self._encode(batch, shapes_for(self), kwargs)
        logits = self.classifier(self.dropout(encoded[0]))  # [S, L, labels]
        loss = (
            None if batch.labels is None else class_loss(logits.flatten(0, 1), batch.labels, count, batch.host_labels)
        )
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
        **kwargs: Options,
    ) -> QuestionAnsweringModelOutput:
        inputs = Inputs(input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds)
        batch = self._survey(inputs, kwargs, None)
        encoded, extras = self._encode(batch, shapes_for(self), kwargs)
        logits, real = self.qa_outputs(encoded[0]), batch.real  # [S, L, 2]
        if real is not None:
            logits = torch.where(beside(real, logits)[:, :, None], logits, torch.finfo(logits.dtype).min)
        start, end = (side.contiguous() for side in logits.unbind(-1))
        loss = None
        if start_positions is not None and end_positions is not None:
            batch.refuse_flattened("The loss of question answering")
            # `Trainer` counts only `labels`, so it sends no count here and divides this mean itself.
            loss = span_loss(logits, torch.column_stack([start_positions, end_positions]), real, batch.first)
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
        **kwargs: Options,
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
        batch = self._survey(Inputs(ids, mask, types, positions, embeds), kwargs, labels, "first")  # [S * C, L]
        batch.refuse_flattened("Multiple choice")
        encoded, extras = self._encode(batch, shapes_for(self), kwargs)
        choices = next(x for x in (input_ids, inputs_embeds) if x is not None).shape[1]
        logits = self.classifier(self.dropout(encoded.pooler_output)).view(-1, choices)
        count = kwargs.get("num_items_in_batch")
        loss = None if labels is None else choice_loss(logits, labels, count, batch.host_labels)
        return self._returned(MultipleChoiceModelOutput(loss=loss, logits=logits, **extras), kwargs)
