"""What a run is to compute: the user's flags, with the gaps filled from the recipe.

The plan is stored with the run, so a release with other defaults still resumes it as it began.
"""

from argparse import Namespace
from dataclasses import asdict, dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase

from modeling_roberta_repro.configuration import longest_sequence
from modeling_roberta_repro.masking import Masking
from tokenization.bpe import check_vocab_size
from tokenization.corpus.packing import Packing
from tokenization.corpus.paragraphs import DocumentRule
from tokenization.corpus.prepared import Prepared
from tokenization.errors import InputError
from tokenization.tokenizer_files import load_tokenizer, tokenizer_digest

from ..checkpoints.loading import load_config, load_model, nearest_size, weights_digest
from ..runs.options import binding, flag, given_batch_size, sets_batch_size
from .new_tokens import check_keeps_ids
from .recipes import CONTINUING, DEFAULT_SIZE, FROM_SCRATCH, PAPER_MASK_SHARE, Recipe

OPTIMIZER_FIELDS = ("learning_rate", "max_grad_norm", "adam_beta1", "adam_beta2", "adam_epsilon", "weight_decay")
# The flags that make up a plan. The first group decides the prepared data.
DATA_SETTINGS = ("corpus", "text", "encoding", "document", "tokenizer", "vocab_size", "packing", "max_length")
RUN_SETTINGS = ("recipe", "size", "start_from", "steps", "minutes", "batch_size", "masking", "seed", "save_as")


@dataclass(frozen=True)
class Plan:
    corpus: str  # A digest of its content, as is `tokenizer`.
    text: str | None
    encoding: str | None
    document: DocumentRule
    tokenizer: str | None
    vocab_size: int
    packing: Packing
    max_length: int
    recipe: str
    size: str | None
    start_from: str | None
    start_digest: str | None  # Of the starting weights, so that their folder may move but not change.
    steps: int | None
    minutes: float | None
    most_passes: int | None
    batch_size: int
    masking: Masking
    seed: int
    save_as: str
    dropout: float
    neighbour_initialisation: bool
    arguments: dict[str, Any]  # For `TrainingArguments`.
    mask_share: float = PAPER_MASK_SHARE  # What a stored plan without this field used.
    decay_share: float | None = None

    def settings(self) -> dict[str, Any]:
        return {**asdict(self), **self.arguments, "start_from": self.start_digest, "max_steps": self.steps}


def requested_settings(options: Namespace, fields: dict[str, Any], plan: Plan) -> dict[str, Any]:
    """The flags as they were typed, with None for those left out and digests in place of paths."""
    typed = {name: getattr(options, name) for name in DATA_SETTINGS + RUN_SETTINGS}
    if sets_batch_size(fields):
        typed["batch_size"] = plan.batch_size
    identities = {
        "corpus": plan.corpus,
        "tokenizer": options.tokenizer and plan.tokenizer,
        "start_from": plan.start_digest,
    }
    return {**typed, **identities, **binding(fields)}


def given_tokenizer(options: Namespace, prepared: Prepared | None) -> PreTrainedTokenizerBase | None:
    """The tokenizer to use, or None if one has to be trained."""
    tokenizer = load_tokenizer(options.tokenizer) if options.tokenizer else None
    if prepared:
        if tokenizer and tokenizer_digest(tokenizer) != tokenizer_digest(prepared.tokenizer):
            raise InputError(f"{options.corpus[0]} was prepared with another tokenizer. Leave --tokenizer out.")
        tokenizer = prepared.tokenizer
    if options.start_from:
        if options.vocab_size:
            raise InputError(
                f"--vocab-size cannot change {options.start_from}'s vocabulary. Grow it with `roberta-repro "
                f"tokenizer CORPUS --extend {options.start_from} --out T`, then pass --tokenizer T."
            )
        own = load_tokenizer(options.start_from)
        tokenizer = tokenizer or own
        check_keeps_ids(own, tokenizer, options.start_from)
    return tokenizer


def make_plan(
    options: Namespace,
    fields: dict[str, Any],
    corpus_digest: str,
    tokenizer: PreTrainedTokenizerBase | None,
    prepared: Prepared | None,
    processes: int,
) -> Plan:
    recipe_name = options.recipe or "fast"
    size = None if options.start_from else options.size or DEFAULT_SIZE[recipe_name]
    if prepared:
        _check_agrees_with_prepared(options, prepared)
    stored = prepared.report if prepared else {}
    max_length = options.max_length or stored.get("max_length")
    if size:
        recipe = FROM_SCRATCH[recipe_name][size]
    else:
        recipe, max_length = _continuing(options.start_from, recipe_name, max_length)
    vocab_size = len(tokenizer) if tokenizer else options.vocab_size or recipe.vocab_size
    if not tokenizer:
        check_vocab_size(vocab_size)

    arguments = {name: getattr(recipe, name) for name in OPTIMIZER_FIELDS}
    decay_share = None if {"lr_scheduler_type", "lr_scheduler_kwargs"} & set(fields) else recipe.decay_share
    schedule = "warmup_stable_decay" if decay_share else "linear"
    arguments |= {"warmup_steps": recipe.warmup_share, "lr_scheduler_type": schedule, **binding(fields)}
    budgets = [options.steps, options.minutes, arguments.pop("max_steps", None), arguments.get("num_train_epochs")]
    if sum(map(bool, budgets)) > 1:
        raise InputError("Give only one of --steps, --minutes, --max_steps and --num_train_epochs.")
    by_default = not any(budgets)
    by_the_clock = by_default and not recipe.steps
    return Plan(
        corpus=corpus_digest,
        text=options.text,
        encoding=options.encoding,
        document=options.document or "file",
        tokenizer=tokenizer_digest(tokenizer) if tokenizer else None,
        vocab_size=vocab_size,
        packing=options.packing or stored.get("packing", "full"),
        max_length=max_length or recipe.max_length,
        recipe=recipe_name,
        size=size,
        start_from=options.start_from,
        start_digest=weights_digest(load_model(options.start_from, "ForMaskedLM").state_dict())
        if options.start_from
        else None,
        steps=recipe.steps if by_default else options.steps or fields.get("max_steps"),
        minutes=recipe.minutes if by_the_clock else options.minutes,
        most_passes=recipe.most_passes if by_the_clock else None,
        batch_size=given_batch_size(options.batch_size, fields, processes) or recipe.batch_size,
        masking=options.masking or "token",
        seed=options.seed or 0,
        save_as=options.save_as or "roberta-repro",
        dropout=recipe.dropout,
        neighbour_initialisation=recipe.neighbour_initialisation and size is not None,
        arguments=arguments,
        mask_share=recipe.mask_share,
        decay_share=decay_share,
    )


def _continuing(name: str, recipe_name: str, max_length: int | None) -> tuple[Recipe, int]:
    config = load_config(name)
    limit = longest_sequence(config)
    if max_length and max_length > limit:
        raise InputError(f"Blocks of {max_length} tokens do not fit {name}. Use --max-length {limit} or less.")
    return CONTINUING[recipe_name][nearest_size(config)], max_length or min(
        limit, load_tokenizer(name).model_max_length
    )


def _check_agrees_with_prepared(options: Namespace, prepared: Prepared) -> None:
    stored = {**prepared.report, "vocab_size": len(prepared.tokenizer)}
    for name in ("packing", "max_length", "vocab_size", "text", "encoding", "document"):
        if getattr(options, name) not in (None, stored.get(name)):
            was = f" with {flag(name)} {stored[name]}" if name in stored else ""
            raise InputError(
                f"{options.corpus[0]} is already prepared{was}. Leave {flag(name)} out, or prepare it anew."
            )
