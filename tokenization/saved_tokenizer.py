"""Reading a saved tokenizer as `AutoTokenizer` does, with the `tokenizers` library alone.

Transformers' class for a family takes only the vocabulary from tokenizer.json. It sets up the other steps itself, from
tokenizer_config.json, so the same is done here.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from .errors import NO_MEMORY, NO_ROOM, InputError, cause_like, first_line
from .model_files import TOKENIZER_MARKER, find_file, read_json

TOKENIZER_FILE = "tokenizer.json"
CONTROL_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
ROBERTAS_CONTROLS = dict(zip(CONTROL_ROLES, ("<s>", "</s>", "<unk>", "</s>", "<pad>", "<s>", "<mask>"), strict=True))
BERTS_CONTROLS = {"unk": "[UNK]", "sep": "[SEP]", "pad": "[PAD]", "cls": "[CLS]", "mask": "[MASK]"}
TOKEN_FIELDS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")
NO_LIMIT = int(1e30)

Settings = dict[str, Any]


@dataclass(frozen=True)
class SavedTokenizer:
    """What inference needs of a tokenizer. The attributes have the names that they have in Transformers."""

    name_or_path: str
    backend_tokenizer: Tokenizer  # It neither truncates nor pads.
    special_tokens_map: dict[str, str]
    all_special_tokens: list[str]
    model_max_length: int
    truncation_side: str
    model_input_names: list[str]

    def settings(self) -> Settings:
        """A tokenizer_config.json under which any reader takes the backend's tokenizer.json as it is."""
        fields = {name: getattr(self, name) for name in ("model_max_length", "truncation_side", "model_input_names")}
        extra = [token for token in self.all_special_tokens if token not in self.special_tokens_map.values()]
        generic = {"tokenizer_class": "PreTrainedTokenizerFast", "extra_special_tokens": extra}
        return generic | self.special_tokens_map | fields


def read_tokenizer(name: str, usual_class: str) -> SavedTokenizer | None:
    """A model's tokenizer. None if only Transformers can read it: another class, or a SentencePiece file alone."""
    settings = read_json(name, TOKENIZER_MARKER)
    kind = CLASSES.get(str(settings.get("tokenizer_class") or usual_class).removesuffix("Fast"))
    try:
        stored = kind and _stored(name, kind)
        return _completed(name, stored, kind, settings) if kind and stored else None
    except Exception as error:  # `tokenizers` raises the bare class for a damaged file.
        if isinstance(error, InputError) or cause_like(f"{NO_MEMORY}|{NO_ROOM}", error):
            raise
        raise unreadable_tokenizer(name, error) from None


def unreadable_tokenizer(name: str, error: Exception) -> InputError:
    return InputError(
        f"Cannot load a tokenizer from {name}: {first_line(error)}. Give a tokenizer's or "
        "a model's folder, or a Hub name such as FacebookAI/roberta-base."
    )


def check_tokenizer(name: str, tokenizer: Any) -> None:
    """Refuse a tokenizer, ours or Transformers', that no RoBERTa could have."""
    # Given a model's folder with no tokenizer files, Transformers builds one of special tokens alone.
    if tokenizer.backend_tokenizer.get_vocab_size() <= len(tokenizer.all_special_tokens) + 4:
        raise no_tokenizer_files(name)
    if any(control_id(tokenizer, role) is None for role in ("cls", "sep", "pad")):
        raise InputError(
            f"{name} is not a RoBERTa tokenizer: it needs <s>, </s> and <pad>, or the like. Train one, "
            "or use FacebookAI/roberta-base."
        )


def check_has_mask(tokenizer: Any) -> None:
    if control_id(tokenizer, "mask") is None:
        raise InputError(
            f"The tokenizer of {tokenizer.name_or_path} has no <mask> or the like, so no token can be hidden. Use a "
            "pretrained model's, such as FacebookAI/roberta-base."
        )


def no_tokenizer_files(name: str) -> InputError:
    return InputError(f"{name} holds no tokenizer files. Save the model's tokenizer there with save_pretrained.")


def control_id(tokenizer: Any, role: str) -> Any:
    """The id of the token with one of the `CONTROL_ROLES`, or None."""
    token = tokenizer.special_tokens_map.get(f"{role}_token")
    return token and tokenizer.backend_tokenizer.token_to_id(str(token))


@dataclass(frozen=True)
class TokenizerClass:
    """One of Transformers' tokenizer classes."""

    model: type[models.Model]
    controls: dict[str, str]  # By role, unless the settings name others.
    set_steps: Callable[[Tokenizer, Tokenizer, Settings], None] | None  # Those before the model, given the stored ones.
    layout: Callable[[Tokenizer, dict[str, str], Settings], processors.PostProcessor] | None
    extra_tokens: tuple[str, ...] = ()
    gives_token_types: bool = False


def _stored(name: str, kind: TokenizerClass) -> Tokenizer | None:
    if file := find_file(name, TOKENIZER_FILE):
        stored = Tokenizer.from_file(str(file))
        return stored if isinstance(stored.model, kind.model) else None
    if kind.model is models.BPE:
        if not ((vocabulary := find_file(name, "vocab.json")) and (merges := find_file(name, "merges.txt"))):
            raise no_tokenizer_files(name)
        return Tokenizer(models.BPE.from_file(str(vocabulary), str(merges)))
    if kind.model is models.WordPiece and (vocabulary := find_file(name, "vocab.txt")):
        return Tokenizer(models.WordPiece.from_file(str(vocabulary)))
    return None


def _completed(name: str, stored: Tokenizer, kind: TokenizerClass, settings: Settings) -> SavedTokenizer:
    if "added_tokens_decoder" not in settings:  # Older releases of Transformers saved these apart.
        settings = settings | read_json(name, "special_tokens_map.json")
    by_role = {role: settings.get(f"{role}_token", kind.controls.get(role)) for role in CONTROL_ROLES}
    controls = {role: _token(token) for role, token in by_role.items() if token}
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or kind.extra_tokens
    special = [*controls.values(), *map(_token, extra.values() if isinstance(extra, dict) else extra)]
    contents = list(dict.fromkeys(token.content for token in special))

    backend = Tokenizer(stored.model) if kind.set_steps else stored
    truncation = stored.truncation or {}
    if kind.set_steps:
        kind.set_steps(backend, stored, settings)
    added = _added_tokens(name, stored, settings, contents)
    known = {token.content for token in [*added, *backend.get_added_tokens_decoder().values()]}
    added += [token for token in special if token.content not in known]
    for token in added:
        token.special = token.special or token.content in {control.content for control in controls.values()}
    backend.add_tokens(added)
    named = {role: token.content for role, token in controls.items()}
    if kind.layout:
        backend.post_processor = kind.layout(backend, named, settings)
    backend.no_truncation()
    backend.no_padding()
    return SavedTokenizer(
        name,
        backend,
        {f"{role}_token": token for role, token in named.items()},
        contents,
        int(settings.get("model_max_length", settings.get("max_len")) or NO_LIMIT),
        settings.get("truncation_side") or truncation.get("direction", "right"),
        settings.get("model_input_names") or ["input_ids", *["token_type_ids"] * kind.gives_token_types],
    )


def _added_tokens(name: str, stored: Tokenizer, settings: Settings, special: list[str]) -> list[AddedToken]:
    """The tokens that are found in a text before it is split, in the order of their ids."""
    if "added_tokens_decoder" in settings:
        by_id = {int(number): _token(x, special=False) for number, x in settings["added_tokens_decoder"].items()}
    else:
        listed = read_json(name, "added_tokens.json").items()
        by_id = {number: _token(content, special=content in special) for content, number in listed}
        by_id |= stored.get_added_tokens_decoder()
    return [by_id[number] for number in sorted(by_id)]


def _token(saved: str | Settings, special: bool = True) -> AddedToken:
    fields: Settings = {"content": saved} if isinstance(saved, str) else saved
    kept = {name: fields[name] for name in TOKEN_FIELDS if name in fields}
    kept["special"] = special or fields.get("special", False)
    return AddedToken(**kept)


def _byte_level(backend: Tokenizer, stored: Tokenizer, settings: Settings) -> None:
    model: Any = backend.model
    model.dropout = model.unk_token = None
    model.continuing_subword_prefix = model.end_of_word_suffix = ""
    model.fuse_unk = model.byte_fallback = model.ignore_merges = False
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(settings.get("add_prefix_space")))
    backend.decoder = decoders.ByteLevel()


def _sentence_piece(backend: Tokenizer, stored: Tokenizer, settings: Settings) -> None:
    steps: Any = stored.normalizer if isinstance(stored.normalizer, normalizers.Sequence) else [stored.normalizer]
    if character_map := [step for step in steps if isinstance(step, normalizers.Precompiled)]:
        backend.normalizer = character_map[0]
    scheme = "always" if settings.get("add_prefix_space", True) else "never"
    splits = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme=scheme)]
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(splits), decoders.Metaspace(prepend_scheme=scheme)


def _word_piece(backend: Tokenizer, stored: Tokenizer, settings: Settings) -> None:
    model: Any = backend.model
    model.continuing_subword_prefix, model.max_input_chars_per_word = "##", 100
    backend.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
        strip_accents=settings.get("strip_accents"),
        lowercase=settings.get("do_lower_case", True),
    )
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()


def _robertas_layout(backend: Tokenizer, controls: dict[str, str], settings: Settings) -> processors.PostProcessor:
    end, start = ((controls[role], backend.token_to_id(controls[role]) or 0) for role in ("sep", "cls"))
    adds_space = bool(settings.get("add_prefix_space"))
    return processors.RobertaProcessing(end, start, settings.get("trim_offsets", True), adds_space)


def _template(start: str, end: str, pair: str) -> Callable[..., processors.PostProcessor]:
    """A layout whose first and last tokens have these roles."""

    def layout(backend: Tokenizer, controls: dict[str, str], settings: Settings) -> processors.PostProcessor:
        tokens = {"start": controls[start], "end": controls[end]}
        ids = [{"id": part, "ids": [backend.token_to_id(x)], "tokens": [x]} for part, x in tokens.items()]
        return processors.TemplateProcessing("start $A end", f"start $A end {pair}", ids)

    return layout


_SENTENCE_PIECE = models.Unigram, ROBERTAS_CONTROLS, _sentence_piece, _template("bos", "eos", "end $B end")
_WORD_PIECE = models.WordPiece, BERTS_CONTROLS, _word_piece, _template("cls", "sep", "$B:1 end:1")
_GENERIC = TokenizerClass(models.Model, {}, None, None)
CLASSES = {
    "RobertaTokenizer": TokenizerClass(models.BPE, ROBERTAS_CONTROLS, _byte_level, _robertas_layout),
    "XLMRobertaTokenizer": TokenizerClass(*_SENTENCE_PIECE),
    "CamembertTokenizer": TokenizerClass(*_SENTENCE_PIECE, extra_tokens=("<s>NOTUSED", "</s>NOTUSED", "<unk>NOTUSED")),
    **dict.fromkeys(["BertTokenizer", "ElectraTokenizer"], TokenizerClass(*_WORD_PIECE, gives_token_types=True)),
    "DistilBertTokenizer": TokenizerClass(*_WORD_PIECE),
    "PreTrainedTokenizer": _GENERIC,
    "TokenizersBackend": _GENERIC,
}
