"""A tokenizer with fewer tokens, which splits as before any text that used only those."""

import json
import tempfile
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from .errors import InputError
from .model_files import TOKENIZER_MARKER
from .tokenizer_files import load_tokenizer

BYTE_LEVEL_SPACES = set("ĠĊĉč")


def check_can_be_trimmed(tokenizer: PreTrainedTokenizerBase) -> None:
    if (kind := type(tokenizer.backend_tokenizer.model).__name__) not in ("BPE", "Unigram", "WordPiece"):
        raise InputError(
            f"The tokenizer of {tokenizer.name_or_path} is {kind}, which cannot be trimmed. Leave out "
            "`trim_vocabulary`."
        )


def needed_ids(tokenizer: PreTrainedTokenizerBase, used: Iterable[int]) -> list[int]:
    """The ids to keep, in order: the used tokens, their parts, and those that any text can fall back on."""
    model, vocabulary = specification(tokenizer)["model"], tokenizer.get_vocab()
    # RoBERTa counts positions from the id of <pad>, so that must stay.
    ids = {*used, *tokenizer.added_tokens_decoder, *range(tokenizer.pad_token_id + 1)}
    ids |= {*tokenizer.all_special_ids, *tokenizer("a")["input_ids"], *tokenizer("a", "a")["input_ids"]}
    prefix = model.get("continuing_subword_prefix") or ""
    waiting = [piece for piece, number in vocabulary.items() if number in ids or _is_basic(piece.removeprefix(prefix))]
    parts, kept = defaultdict[str, list[str]](list), set[str]()
    for pair in model.get("merges", []):
        parts[merged_token(pair, model)] += pair
    while waiting:
        kept.add(piece := waiting.pop())
        waiting += parts.pop(piece, [])
    return sorted(vocabulary[piece] for piece in kept)


def trimmed(tokenizer: PreTrainedTokenizerBase, kept: list[int], scratch: Path) -> PreTrainedTokenizerBase:
    """The tokenizer with only the `kept` ids. The token that had the id `kept[n]` gets the id n."""
    spec, new_ids = specification(tokenizer), {old: new for new, old in enumerate(kept)}
    model = spec["model"]
    if model["type"] == "Unigram":
        model["vocab"] = [entry for number, entry in enumerate(model["vocab"]) if number in new_ids]
        model["unk_id"] = new_ids.get(model["unk_id"])
    else:
        model["vocab"] = {piece: new_ids[number] for piece, number in model["vocab"].items() if number in new_ids}
    if model["type"] == "BPE":
        model["merges"] = [pair for pair in model["merges"] if merged_token(pair, model) in model["vocab"]]
    for token in spec["added_tokens"]:
        token["id"] = new_ids[token["id"]]
    _renumber(spec["post_processor"] or {}, new_ids)
    return with_specification(tokenizer, spec, scratch)


def with_specification(
    tokenizer: PreTrainedTokenizerBase, spec: dict[str, Any], scratch: Path
) -> PreTrainedTokenizerBase:
    """A tokenizer of the same class and settings, with `spec` as its tokenizer.json."""
    saved = Path(tempfile.mkdtemp(dir=scratch))
    tokenizer.save_pretrained(saved)
    settings = json.loads((saved / TOKENIZER_MARKER).read_bytes())
    if added := settings.get("added_tokens_decoder"):
        ids = {token["content"]: token["id"] for token in spec["added_tokens"]}
        settings["added_tokens_decoder"] = {ids[token["content"]]: token for token in added.values()}
    (folder := saved / "changed").mkdir()  # Apart from any other file that holds the old vocabulary.
    (folder / TOKENIZER_MARKER).write_text(json.dumps(settings), encoding="utf-8")
    (folder / "tokenizer.json").write_text(json.dumps({**spec, "truncation": None, "padding": None}), encoding="utf-8")
    return load_tokenizer(str(folder))


def specification(tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
    return dict(json.loads(tokenizer.backend_tokenizer.to_str()))


def _is_basic(piece: str) -> bool:
    """Whether a token is a character, a byte or the space between lines."""
    return len(piece) == 1 or (len(piece) == 6 and piece.startswith("<0x")) or set(piece) <= BYTE_LEVEL_SPACES


def merged_token(pair: list[str], model: dict[str, Any]) -> str:
    return pair[0] + pair[1].removeprefix(model.get("continuing_subword_prefix") or "")


def _renumber(processor: dict[str, Any], new_ids: dict[int, int]) -> None:
    for inner in processor.get("processors", []):
        _renumber(inner, new_ids)
    for role in processor.keys() & {"cls", "sep"}:
        processor[role][1] = new_ids[processor[role][1]]
    for part in processor.get("special_tokens", {}).values():
        part["ids"] = [new_ids[number] for number in part["ids"]]
