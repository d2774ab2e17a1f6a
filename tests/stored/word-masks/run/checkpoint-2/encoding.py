"""One pass through the embeddings, the encoder and the pooler, as fast as the modules and hooks in them allow.

Shapes: S = sequences, L = padded length, T = real tokens laid end to end, D = hidden size.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Unpack

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions
from transformers.utils import TransformersKwargs

from .batch import Batch
from .capabilities import is_hooked, is_tracing
from .layers import is_ours
from .layout import Layout
from .padding import first_states
from .records import Records
from .shapes import Shapes, explain_flat_shapes, keeps_stock_shapes, lay_out, stock_mask

if TYPE_CHECKING:
    Options = Any
else:  # Transformers reads from this annotation what a model takes, such as `output_attentions`.
    Options = Unpack[TransformersKwargs]


def option(config: PreTrainedConfig, name: str, options: Mapping[str, Any]) -> Any:
    given = options.get(name)
    return getattr(config, name) if given is None else given


def shapes_for(model: PreTrainedModel, head: nn.Module | None = None) -> Shapes:
    """A pooler or a classification `head` of the user's may read every position, so the padding is computed for it."""
    if keeps_stock_shapes(model):
        return "stock"
    readers = (head, getattr(model.base_model, "pooler", None))
    return "flat" if all(reader is None or _reads_first(reader) for reader in readers) else "with padding"


def read_first(reader: nn.Module, states: Tensor, batch: Batch, shapes: Shapes) -> Tensor:
    """Call a pooler or a classification head on [S, L, D]. Ours find each sequence's `<s>` in the first column."""
    if batch.first is None or not _reads_first(reader):
        return reader(states)
    first = first_states(states, batch.first)[:, None]
    return reader(torch.cat([first, states[:, 1:]], 1) if shapes == "stock" and batch.starts is None else first)


def encode(
    model: PreTrainedModel, batch: Batch, shapes: Shapes, options: Mapping[str, Any], is_watched: bool
) -> BaseModelOutputWithPoolingAndCrossAttentions:
    config = model.config
    states, maps = option(config, "output_hidden_states", options), bool(option(config, "output_attentions", options))
    batch.check_fits(model.embeddings, with_padding=shapes != "flat")
    layout = lay_out(batch, maps or config._attn_implementation == "eager", shapes)
    records = Records(layout.tokens, config.num_hidden_layers, states, maps) if states or maps else None

    if shapes == "stock":
        hidden = _in_stock_shapes(model, batch, layout, records, {**options, "output_attentions": maps})
    else:
        narrows = shapes == "flat" and records is None and not is_watched and _can_narrow(model, batch)
        try:
            hidden = _laid_end_to_end(model, batch, layout, records, narrows)
        except Exception as error:
            if not is_tracing() and not isinstance(error, torch.OutOfMemoryError):
                explain_flat_shapes(error, model)
            raise
    return BaseModelOutputWithPoolingAndCrossAttentions(
        last_hidden_state=hidden,
        pooler_output=None if model.pooler is None else read_first(model.pooler, hidden, batch, shapes),
        hidden_states=None if records is None else records.all_states(hidden),
        attentions=None if records is None or records.maps is None else tuple(records.maps),
        cross_attentions=() if maps else None,  # As in stock, so that tuples are equally long.
    )


def _in_stock_shapes(
    model: PreTrainedModel, batch: Batch, layout: Layout, records: Records | None, options: dict[str, Any]
) -> Tensor:
    positions = batch.inputs.position_ids if batch.starts is None else batch.positions
    hidden = _embed_as_stock(model, batch, positions)
    passed = {name: value for name, value in options.items() if name != "return_dict"}
    if records is not None:
        passed["_records"] = records
    mask = stock_mask(model, batch, layout, hidden)
    return model.encoder(hidden, attention_mask=mask, position_ids=positions, **passed)[0]


def _laid_end_to_end(
    model: PreTrainedModel, batch: Batch, layout: Layout, records: Records | None, narrows: bool
) -> Tensor:
    ids, _, types, _, embeds = batch.inputs
    if is_ours(model.embeddings):
        hidden = model.embeddings(ids, types, batch.positions, embeds, layout=layout)  # [T, D]
    else:
        hidden = layout.tokens.gather(_embed_as_stock(model, batch, batch.positions))
    if narrows:
        return batch.read.scatter(model.encoder(hidden, layout, _rows=batch.rows))
    encoded = model.encoder(hidden, layout, **({} if records is None else {"_records": records}))
    return layout.tokens.scatter(encoded if isinstance(encoded, Tensor) else encoded[0])


def _embed_as_stock(model: PreTrainedModel, batch: Batch, positions: Tensor | None) -> Tensor:
    ids, _, types, _, embeds = batch.inputs
    return model.embeddings(input_ids=ids, position_ids=positions, token_type_ids=types, inputs_embeds=embeds)


def _can_narrow(model: PreTrainedModel, batch: Batch) -> bool:
    """Whether nobody could tell that the last layer computes only the rows that a head reads."""
    encoder = model.encoder
    if batch.rows is None or not is_ours(encoder) or not encoder.layer:
        return False
    last = encoder.layer[-1]
    watchers = [encoder, *last.modules(), *([] if model.pooler is None else [model.pooler])]
    return is_ours(last) and is_ours(last.attention) and not any(map(is_hooked, watchers))


def _reads_first(reader: nn.Module) -> bool:
    reader = getattr(reader, "original_module", reader)  # PEFT wraps a head that it trains.
    return is_ours(getattr(reader, "_old_forward", reader))  # Accelerate wraps the `forward` of one that it places.
