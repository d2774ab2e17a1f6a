"""Encoding a user's text, in which `<s>` or `<mask>` is only text."""

import json
from typing import Any

from tokenizers import AddedToken, Tokenizer
from tokenizers.models import Unigram

from .saved_tokenizer import CONTROL_ROLES, TOKEN_FIELDS


def literal_encoder(tokenizer: Any, keeps_markers: bool = True, keeps_controls: bool = False) -> Tokenizer:
    """The backend of a tokenizer, ours or Transformers', that adds nothing, cuts nothing and reads controls as text.

    Other special tokens, such as a marker `<e1>`, keep their one id if it `keeps_markers`. If it `keeps_controls` too,
    it reads a text as Transformers does.
    """
    backend = tokenizer.backend_tokenizer
    added = [token for _, token in sorted(backend.get_added_tokens_decoder().items())]
    literal = {token.content for token in added if token.special} | set(tokenizer.all_special_tokens)
    if keeps_controls:
        literal = set()
    elif keeps_markers:
        controls = tuple(filter(None, (tokenizer.special_tokens_map.get(f"{role}_token") for role in CONTROL_ROLES)))
        literal = {token for token in literal if token.startswith(controls)}  # CamemBERT has <s>NOTUSED too.
    # SentencePiece models also have the special tokens as ordinary pieces. No piece can match a space.
    renamed = {token: f" {token}" for token in literal} if isinstance(backend.model, Unigram) else {}
    encoder = Tokenizer(_with_renamed_pieces(backend, renamed) if renamed else backend.model)
    for step in ("normalizer", "pre_tokenizer", "decoder"):
        setattr(encoder, step, getattr(backend, step))
    copies = []
    for token in added:
        changed: dict[str, Any] = {
            "content": renamed.get(token.content, token.content),
            "special": token.content in literal,
        }
        copies.append(AddedToken(**{field: getattr(token, field) for field in TOKEN_FIELDS} | changed))
    encoder.add_tokens(copies)
    encoder.encode_special_tokens = True
    return encoder


def _with_renamed_pieces(backend: Tokenizer, renamed: dict[str, str]) -> Unigram:
    model = json.loads(backend.to_str())["model"]
    pieces = [(renamed.get(piece, piece), score) for piece, score in model["vocab"]]
    return Unigram(pieces, model["unk_id"], model["byte_fallback"])
