"""The encoder and its five heads, as Transformers models. A forward pass starts here, and goes on in layers.py.

"Stock" is Transformers' own RoBERTa, whose arguments and outputs these classes keep. They share a file because
Transformers copies the saved class's file into a checkpoint, and any head should load from there.

Shapes: S = sequences, L = padded length, T = real tokens laid end to end, R = rows that are read, D = hidden size.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.modeling_outputs import (
    BaseModelOutputWithPoolingAndCrossAttentions,
    MaskedLMOutput,
    MultipleChoiceModelOutput,
    QuestionAnsweringModelOutput,
    SequenceClassifierOutput,
    TokenClassifierOutput,
)
from transformers.utils import TransformersKwargs

from .configuration import check_config
from .cuda_kernels import CudaKernels  # noqa: F401 (importing it registers it)
from .families import family_of, position_origin
from .inputs import (
    Integers,
    check_positions,
    check_sequences,
    check_token_ids,
    check_token_types,
    refuse_decoding,
    rows_of,
)
from .inspection import is_hooked
from .kernels import Layout, choose, lay_out
from .layers import ClassificationHead, Embeddings, Encoder, LanguageModelHead, Pooler, head_dropout
from .losses import choice_loss, class_loss, sequence_loss, span_loss, target_loss
from .observers import choose_shapes, reads_first_token
from .pretrained import RobertaReproPreTrainedModel, option
from .stock_shapes import Recorder, stock_mask
from .unpadding import Batch, Inputs, Padded, Read, Selection, lay_end_to_end, on_device_of, upload

if TYPE_CHECKING:
    # Transformers 5.8 and older copy only the files that this one names.
    from .freezing import freeze  # noqa: F401
    from .frozen_linear import FrozenLinear  # noqa: F401

    Options = Any
else:  # Transformers reads from this annotation what a model takes, such as `output_attentions`.
    Options = Unpack[TransformersKwargs]


class RobertaReproModel(RobertaReproPreTrainedModel):
    """The encoder. It skips padding unless a user's hook or module needs it. States there are zero."""

    _auto_class: str | None = "AutoModel"

    def __init__(self, config: PreTrainedConfig, add_pooling_layer: bool = True) -> None:
        check_config(config)
        super().__init__(config)
        self.gradient_checkpointing = False
        self.embeddings = Embeddings(config)
        self.encoder = Encoder(config)
        self.pooler = Pooler(config) if add_pooling_layer and family_of(config).has_pooler else None
        self.post_init()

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
        *,
        prepared_batch: Batch | None = None,
        **kwargs: Options,
    ) -> BaseModelOutputWithPoolingAndCrossAttentions:
        """Stock's arguments and outputs. A head also passes the `prepared_batch` that it has made of the inputs."""
        crossed = {"encoder_hidden_states": encoder_hidden_states, "encoder_attention_mask": encoder_attention_mask}
        refuse_decoding({**kwargs, **crossed, "cache": cache})
        inputs = Inputs(input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds)
        batch = self._batch_of(inputs, prepared_batch, kwargs)
        batch.check_fits(self.embeddings)

        config = self.config
        states, maps = option(config, "output_hidden_states", kwargs), bool(option(config, "output_attentions", kwargs))
        layout = lay_out(batch, forms_attention_maps=maps or config._attn_implementation == "eager")
        recorder = Recorder(layout.tokens, config.num_hidden_layers, states, maps) if states or maps else None
        if batch.shapes == "stock":
            hidden = self._encode_padded(batch, layout, recorder, {**kwargs, "output_attentions": maps})
        else:
            hidden = self._encode_unpadded(batch, layout, recorder)

        output = BaseModelOutputWithPoolingAndCrossAttentions(
            last_hidden_state=hidden,
            pooler_output=None if self.pooler is None else _on_first_tokens(self.pooler, hidden, batch),
            hidden_states=None if recorder is None else recorder.all_states(hidden),
            attentions=None if recorder is None or recorder.maps is None else tuple(recorder.maps),
            cross_attentions=() if maps else None,  # As in stock, so that tuples are equally long.
        )
        return self._returned(output, kwargs)

    def _encode_unpadded(self, batch: Batch, layout: Layout, recorder: Recorder | None) -> Tensor:
        """The usual way: drop the padding, run the layers, and put each state back in its place in [S, L, D]."""
        ids, _, types, _, embeds = batch.inputs
        hidden = self.embeddings(ids, types, batch.positions, embeds, layout=layout)  # [T, D]
        if recorder is None and self._may_skip_unread_rows(batch):
            return batch.read.scatter(self.encoder(hidden, layout=layout.with_rows(batch.read_rows))[0])  # From [R, D].
        return layout.tokens.scatter(self.encoder(hidden, layout=layout, recorder=recorder)[0])

    def _encode_padded(
        self, batch: Batch, layout: Layout, recorder: Recorder | None, options: dict[str, Any]
    ) -> Tensor:
        """The way for a model with a user's hooks or modules in it: each is called as stock would call it."""
        ids, _, types, given_positions, embeds = batch.inputs
        positions = None if given_positions is None and batch.starts is None else batch.positions
        hidden = self.embeddings(input_ids=ids, position_ids=positions, token_type_ids=types, inputs_embeds=embeds)
        options.pop("return_dict", None)
        if recorder is not None:
            options["recorder"] = recorder
        mask = stock_mask(self, batch, layout, hidden)
        return self.encoder(hidden, attention_mask=mask, position_ids=positions, **options)[0]

    def encode_sequences(
        self,
        sequences: Sequence[Sequence[int]],
        token_type_ids: Sequence[int] | Integers | None = None,
        rows: Sequence[int] | Integers | None = None,
    ) -> Tensor:
        """The last hidden states of sequences that were never padded, laid end to end as [tokens, hidden].

        Args:
            sequences: Lists of token ids, each with its special tokens.
            token_type_ids: One for each token of all the sequences. Default: zeros.
            rows: The tokens whose states are wanted, in ascending order and counted through all the sequences. The
                last layer computes no others. Default: all.
        """
        origin, lengths, tables = position_origin(self.config), list(map(len, sequences)), self.embeddings
        host_types, host_rows = (None if x is None else np.asarray(x, np.int64) for x in (token_type_ids, rows))
        check_sequences(lengths, host_types, host_rows)
        ids, positions, real = lay_end_to_end(sequences, origin)
        check_token_ids(ids, rows_of(tables.word_embeddings))
        check_positions(positions, rows_of(tables.position_embeddings), origin, given=False)
        if host_types is not None:
            check_token_types(host_types, rows_of(tables.token_type_embeddings))
        arrays = ids, positions, real.ravel().astype(np.int64), np.flatnonzero(real), host_types, host_rows
        flat_ids, flat_positions, flat_mask, index, types, wanted = upload(self.device, *arrays)
        assert flat_ids is not None and flat_positions is not None and flat_mask is not None
        mask = flat_mask.view(real.shape) != 0
        tokens = Selection(real.shape) if real.all() else Selection(real.shape, mask, index)

        # NEFTune and attribution tools hook the word embeddings, and expect them padded.
        if choose_shapes(self) == "stock" or is_hooked(tables.word_embeddings) or not self.encoder.layer:
            padded_types = None if types is None else tokens.scatter(types)
            padded = self(tokens.scatter(flat_ids), mask, padded_types, tokens.scatter(flat_positions))
            states = tokens.gather(padded[0])
            return states if wanted is None else states[wanted]
        visible = None if real.all() else mask[:, None, None, :]
        layout = Layout(tokens, choose(self.device), visible, forms_attention_maps=False, lengths=lengths, rows=wanted)
        hidden = tables.add_and_norm(tables.word_embeddings(flat_ids), types, flat_positions, layout)
        return self.encoder(hidden, layout=layout)[0]

    def _batch_of(self, inputs: Inputs, prepared: Batch | None, options: dict[str, Any]) -> Batch:
        if prepared is None:
            return Batch(inputs, options, position_origin(self.config), choose_shapes(self), options.get("labels"))
        if is_hooked(self) or not prepared.is_of(inputs):  # A hook or a subclass may have changed the inputs.
            return Batch(inputs, options, position_origin(self.config), prepared.shapes, prepared.labels)
        return prepared

    def _may_skip_unread_rows(self, batch: Batch) -> bool:
        """Whether nobody could tell if the last layer computed only the rows that the head reads."""
        is_subclassed = type(self).forward is not RobertaReproModel.forward
        is_watched = is_subclassed or is_hooked(self) or (self.pooler is not None and is_hooked(self.pooler))
        return batch.shapes == "flat" and batch.read_rows is not None and len(self.encoder.layer) > 0 and not is_watched


class RobertaReproWithHead(RobertaReproPreTrainedModel):
    """The encoder, as `roberta`, under one of the five heads."""

    def logits_of(self, states: Tensor) -> Tensor:
        """The head alone, on the last states [R, D] of the tokens that it reads."""
        raise NotImplementedError

    def _new_encoder(self, add_pooling_layer: bool = False) -> RobertaReproModel:
        return RobertaReproModel(self.config, add_pooling_layer)

    def _encode(self, batch: Batch, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The encoder's output, and the parts of it that every head passes on."""
        input_ids, *others = batch.inputs
        named = dict(zip(Inputs._fields[1:], others, strict=True))
        encoded = self.roberta(input_ids, **named, **{**options, "return_dict": True}, prepared_batch=batch)
        return encoded, {"hidden_states": encoded.hidden_states, "attentions": encoded.attentions}


class RobertaReproForMaskedLM(RobertaReproWithHead):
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

    def logits_of(self, states: Tensor) -> Tensor:
        return self.lm_head(states)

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
        *,
        sparse_prediction: bool | None = None,
        **kwargs: Options,
    ) -> MaskedLMOutput:
        """Stock's arguments and outputs. With `sparse_prediction`, only the labelled positions are scored, and there
        are no logits. By default that is so in training, if the config says so."""
        refuse_decoding(
            {"encoder_hidden_states": encoder_hidden_states, "encoder_attention_mask": encoder_attention_mask}
        )
        inputs = Inputs(input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds)
        shapes, count = choose_shapes(self), kwargs.get("num_items_in_batch")
        if sparse_prediction is None:
            # In a tuple, missing logits would shift the rest.
            returns_dict = option(self.config, "return_dict", kwargs)
            sparse_prediction = self.training and getattr(self.config, "sparse_prediction", False) and returns_dict
        sparse = sparse_prediction and labels is not None and shapes != "stock"
        read: Read = "labelled" if sparse else "all"
        batch = Batch(inputs, kwargs, position_origin(self.config), shapes, labels, read, labels_by_token=True)
        encoded, extras = self._encode(batch, kwargs)

        scored = Padded(batch.padded.shape) if shapes == "stock" else batch.read
        states = scored.gather(encoded[0])  # [R, D]
        targets = None if batch.labels is None else scored.gather(batch.labels)  # [R]
        if sparse and targets is not None and batch.host_labels is not None:
            return MaskedLMOutput(loss=target_loss(self.lm_head, states, targets, count, batch.host_labels), **extras)
        logits = self.lm_head(states)
        flat = logits if logits.ndim == 2 else logits.flatten(0, -2)
        loss = None if targets is None else class_loss(flat, targets, count, batch.host_labels)
        output = MaskedLMOutput(loss=loss, logits=None if sparse else scored.scatter(logits), **extras)
        return self._returned(output, kwargs)


class RobertaReproForSequenceClassification(RobertaReproWithHead):
    """Classifies or scores a text from its `<s>` token."""

    _auto_class: str | None = "AutoModelForSequenceClassification"

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config)
        self.num_labels = config.num_labels
        self.roberta = self._new_encoder()
        self.classifier = ClassificationHead(config)
        self.post_init()

    def logits_of(self, states: Tensor) -> Tensor:
        return self.classifier(states[:, None])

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
        shapes, count = choose_shapes(self, self.classifier), kwargs.get("num_items_in_batch")
        read: Read = "all" if any(map(is_hooked, self.classifier.modules())) else "first"
        batch = Batch(inputs, kwargs, position_origin(self.config), shapes, labels, read)
        encoded, extras = self._encode(batch, kwargs)
        logits = _on_first_tokens(self.classifier, encoded[0], batch)  # [S, labels]
        loss = None if labels is None else sequence_loss(logits, labels, self.config, count, batch.host_labels)
        return self._returned(SequenceClassifierOutput(loss=loss, logits=logits, **extras), kwargs)


class RobertaReproForTokenClassification(RobertaReproWithHead):
    """Tags every token."""

    _auto_class: str | None = "AutoModelForTokenClassification"

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config)
        self.num_labels = config.num_labels
        self.roberta = self._new_encoder()
        self.dropout = head_dropout(config, "ForTokenClassification")
        self.classifier = nn.Linear(config.hidden_size, config.num_labels)
        self.post_init()

    def logits_of(self, states: Tensor) -> Tensor:
        return self.classifier(self.dropout(states))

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
        batch = Batch(inputs, kwargs, position_origin(self.config), choose_shapes(self), labels, labels_by_token=True)
        encoded, extras = self._encode(batch, kwargs)
        logits = self.logits_of(encoded[0])  # [S, L, labels]
        loss = None
        if batch.labels is not None:
            loss = class_loss(logits.flatten(0, 1), batch.labels, kwargs.get("num_items_in_batch"), batch.host_labels)
        return self._returned(TokenClassifierOutput(loss=loss, logits=logits, **extras), kwargs)


class RobertaReproForQuestionAnswering(RobertaReproWithHead):
    """Scores every token as the start and as the end of an answer. Padding can be neither."""

    _auto_class: str | None = "AutoModelForQuestionAnswering"

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config)
        self.num_labels = config.num_labels
        self.roberta = self._new_encoder()
        self.dropout = head_dropout(config, "ForQuestionAnswering")
        self.qa_outputs = nn.Linear(config.hidden_size, config.num_labels)
        self.post_init()

    def logits_of(self, states: Tensor) -> Tensor:
        return self.qa_outputs(states if self.dropout is None else self.dropout(states))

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
        batch = Batch(inputs, kwargs, position_origin(self.config), choose_shapes(self))
        encoded, extras = self._encode(batch, kwargs)
        logits, real = self.logits_of(encoded[0]), batch.real  # [S, L, 2]
        if real is not None:
            logits = torch.where(on_device_of(real, logits)[:, :, None], logits, torch.finfo(logits.dtype).min)
        start, end = (side.contiguous() for side in logits.unbind(-1))
        loss = None
        if start_positions is not None and end_positions is not None:
            batch.refuse_flattened("The loss of question answering")
            # `Trainer` counts only `labels`, so it sends no count here and divides this mean itself.
            loss = span_loss(logits, torch.column_stack([start_positions, end_positions]), real, batch.first)
        output = QuestionAnsweringModelOutput(loss=loss, start_logits=start, end_logits=end, **extras)
        return self._returned(output, kwargs)


class RobertaReproForMultipleChoice(RobertaReproWithHead):
    """Picks one of several texts. Inputs are [S, choices, L], and the arguments come in stock's order."""

    _auto_class: str | None = "AutoModelForMultipleChoice"

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config)
        self.roberta = self._new_encoder(add_pooling_layer=True)
        self.roberta.pooler = self.roberta.pooler or Pooler(config)
        self.dropout = head_dropout(config, "ForMultipleChoice")
        self.classifier = nn.Linear(config.hidden_size, 1)
        self.post_init()

    def logits_of(self, states: Tensor) -> Tensor:
        assert self.roberta.pooler is not None
        return self.classifier(self.dropout(self.roberta.pooler(states[:, None])))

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
        inputs = Inputs(ids, mask, types, positions, embeds)  # [S * choices, L]
        batch = Batch(inputs, kwargs, position_origin(self.config), choose_shapes(self), labels, "first")
        batch.refuse_flattened("Multiple choice")
        encoded, extras = self._encode(batch, kwargs)
        choices = next(x for x in (input_ids, inputs_embeds) if x is not None).shape[1]
        logits = self.classifier(self.dropout(encoded.pooler_output)).view(-1, choices)
        count = kwargs.get("num_items_in_batch")
        loss = None if labels is None else choice_loss(logits, labels, count, batch.host_labels)
        return self._returned(MultipleChoiceModelOutput(loss=loss, logits=logits, **extras), kwargs)


def _on_first_tokens(reader: nn.Module, states: Tensor, batch: Batch) -> Tensor:
    """Call a pooler or a classification head. Ours look for `<s>` in column 0, so it is put there if it is not."""
    if batch.first is None or not reads_first_token(reader):
        return reader(states)
    first = states.flatten(0, 1).index_select(0, on_device_of(batch.first, states))[:, None]
    return reader(torch.cat([first, states[:, 1:]], 1) if batch.shapes == "stock" and batch.starts is None else first)
