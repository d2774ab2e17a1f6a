"""What a run is to compute: the user's settings, with the gaps filled from the recipe.

The plan is stored with the run, so a release with other defaults still resumes it as it began.
"""

from dataclasses import asdict, dataclass, replace
from typing import Any

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from modeling_roberta_repro.configuration import SIZES
from modeling_roberta_repro.families import longest_sequence
from modeling_roberta_repro.masking import Masking
from tokenization.bpe import check_vocab_size
from tokenization.errors import InputError
from tokenization.fitting import check_can_be_fitted
from tokenization.packing import Packing
from tokenization.paragraphs import DocumentRule
from tokenization.saved_tokenizer import check_has_mask
from tokenization.tokenizer_files import load_tokenizer, tokenizer_digest

from ..checkpoints.loading import load_config, load_model, nearest_size, weights_digest
from ..checkpoints.saving import type_to_save
from ..corpus.prepared import Prepared
from ..runs.options import check_one_budget, deciding_fields, given_batch_size, requested
from ..settings import PretrainSettings
from .recipes import CONTINUING, FITTING_LENGTH, FROM_SCRATCH, FULL_LENGTH, Recipe, fitting, regularisation
from .scale import Resources, layer_weights

OPTIMIZER_FIELDS = ("learning_rate", "max_grad_norm", "adam_beta1", "adam_beta2", "adam_epsilon", "weight_decay")
# These decide the prepared data.
DATA_SETTINGS: tuple[str, ...] = ("corpus", "text", "encoding", "document", "packing", "max_length")
DATA_SETTINGS += ("tokenizer", "vocab_size", "fit_vocabulary")

# With those, these decide the weights. A run's record stores all of them under these names.
TRAINING_SETTINGS = ("recipe", "size", "start_from", "steps", "minutes", "batch_size", "masking", "seed", "save_as")


@dataclass(frozen=True)
class Plan:
    corpus: str  # A digest of its content, as is `tokenizer`.
    text: str | None
    encoding: str | None
    document: DocumentRule
    tokenizer: str | None
    vocab_size: int | None  # None leaves it to the amount of text.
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
    bpe_dropout: float
    neighbour_initialisation: bool
    arguments: dict[str, Any]  # For `TrainingArguments`.
    mask_share: float
    decay_share: float | None
    long_share: float | None
    word_factor: float
    fit_vocabulary: bool

    def settings(self) -> dict[str, Any]:
        return {**asdict(self), **self.arguments, "start_from": self.start_digest, "max_steps": self.steps}


def regularised(plan: Plan, passes: float, tokens: int, fields: dict[str, Any]) -> Plan:
    """The plan for so many passes over a text of so many tokens. `fields` are the user's `TrainingArguments`."""
    if plan.recipe != "fast" or plan.start_from:
        return plan
    chosen = regularisation(passes, tokens)
    arguments = plan.arguments | {"weight_decay": fields.get("weight_decay", chosen.weight_decay)}
    return replace(plan, dropout=chosen.dropout, bpe_dropout=chosen.bpe_dropout, arguments=arguments)


def requested_settings(settings: PretrainSettings, fields: dict[str, Any], plan: Plan) -> dict[str, Any]:
    """The settings as they were given, with digests in place of paths."""
    digests = {
        "corpus": plan.corpus,
        "tokenizer": settings.tokenizer and plan.tokenizer,
        "start_from": plan.start_digest,
    }
    return requested(settings.given(*DATA_SETTINGS, *TRAINING_SETTINGS) | digests, fields, plan.batch_size)


def given_tokenizer(settings: PretrainSettings, prepared: Prepared | None) -> PreTrainedTokenizerBase | None:
    """The tokenizer to use, or None if one has to be trained."""
    tokenizer = load_tokenizer(settings.tokenizer) if settings.tokenizer else None
    if prepared:
        if settings.fit_vocabulary:
            raise InputError("`fit_vocabulary` needs the text, and this corpus is prepared already. Name the text.")
        if tokenizer and tokenizer_digest(tokenizer) != tokenizer_digest(prepared.tokenizer):
            raise InputError("The corpus was prepared with another tokenizer. Leave `tokenizer` out.")
        tokenizer = prepared.tokenizer
    if settings.start_from:
        if settings.vocab_size:
            raise InputError(
                f"`vocab_size` cannot change {settings.start_from}'s vocabulary. Use `fit_vocabulary`, or train a "
                f"tokenizer with `extend` {settings.start_from} and pass that as `tokenizer`."
            )
        own = load_tokenizer(settings.start_from)
        if settings.fit_vocabulary:
            check_can_be_fitted(own)
        tokenizer = tokenizer or own
        check_keeps_ids(own, tokenizer, settings.start_from)
    if tokenizer:
        check_has_mask(tokenizer)
    return tokenizer


def make_plan(
    settings: PretrainSettings,
    fields: dict[str, Any],
    corpus_digest: str,
    tokenizer: PreTrainedTokenizerBase | None,
    prepared: Prepared | None,
    processes: int,
    resources: Resources,
) -> Plan:
    if prepared:
        _check_agrees_with_prepared(settings, prepared)
    stored = prepared.report if prepared else {}
    packing = settings.packing or stored.get("packing", "full")
    size, recipe = _recipe(settings, settings.max_length or stored.get("max_length"), packing, resources)
    vocab_size = len(tokenizer) if tokenizer else settings.vocab_size
    if vocab_size and not tokenizer:
        check_vocab_size(vocab_size)

    arguments = {name: getattr(recipe, name) for name in OPTIMIZER_FIELDS}
    decay_share = None if {"lr_scheduler_type", "lr_scheduler_kwargs"} & set(fields) else recipe.decay_share
    schedule = "warmup_stable_decay" if decay_share else "linear"
    arguments |= {"warmup_steps": recipe.warmup_share, "lr_scheduler_type": schedule, **deciding_fields(fields)}
    arguments.pop("max_steps", None)
    by_default = not check_one_budget({"steps": settings.steps, "minutes": settings.minutes}, fields)
    start_weights = load_model(settings.start_from, "ForMaskedLM").state_dict() if settings.start_from else None
    by_the_clock = by_default and not recipe.steps
    return Plan(
        corpus=corpus_digest,
        text=settings.text,
        encoding=settings.encoding,
        document=settings.document or "file",
        tokenizer=tokenizer_digest(tokenizer) if tokenizer else None,
        vocab_size=vocab_size,
        packing=packing,
        max_length=recipe.max_length,
        recipe=settings.recipe,
        size=size,
        start_from=settings.start_from,
        start_digest=weights_digest(start_weights) if start_weights else None,
        steps=recipe.steps if by_default else settings.steps or fields.get("max_steps"),
        minutes=recipe.minutes if by_the_clock else settings.minutes,
        most_passes=recipe.most_passes if by_the_clock else None,
        batch_size=given_batch_size(settings.batch_size, fields, processes) or recipe.batch_size,
        masking=settings.masking,
        seed=settings.seed,
        save_as=type_to_save(settings.save_as, settings.start_from and load_config(settings.start_from)),
        dropout=recipe.dropout,
        bpe_dropout=0.0,
        neighbour_initialisation=recipe.neighbour_initialisation and size is not None,
        arguments=arguments,
        mask_share=recipe.mask_share,
        decay_share=decay_share,
        long_share=recipe.long_share,
        word_factor=recipe.word_factor,
        fit_vocabulary=settings.fit_vocabulary,
    )


def _recipe(
    settings: PretrainSettings, max_length: int | None, packing: Packing, resources: Resources
) -> tuple[str | None, Recipe]:
    """A new model's size, and the recipe with this run's length of blocks and default batch."""
    minutes, is_fast = settings.minutes or Recipe.minutes, settings.recipe == "fast"
    if settings.start_from:
        config = load_config(settings.start_from)
        size, shape, recipe = None, config.to_dict(), _continuing(settings, config, max_length)
    else:
        size = settings.size or (resources.size(minutes) if is_fast else "base")
        shape, recipe = SIZES[size], FROM_SCRATCH[settings.recipe][size]
        # The long blocks at the end are short ones joined, which would run on into the next document.
        length = max_length or (recipe.max_length if packing == "full" else FULL_LENGTH)
        ends_long = packing == "full" and length < FULL_LENGTH and not settings.max_length
        recipe = replace(recipe, max_length=length, long_share=recipe.long_share if ends_long else None)
    if is_fast:
        weights = layer_weights(shape["num_hidden_layers"], shape["hidden_size"])
        recipe = replace(recipe, batch_size=resources.batch_size(minutes, weights, recipe, recipe.max_length))
    return size, recipe


def _continuing(settings: PretrainSettings, config: PreTrainedConfig, max_length: int | None) -> Recipe:
    assert settings.start_from is not None
    name, limit = settings.start_from, longest_sequence(config)
    if max_length and max_length > limit:
        raise InputError(f"Blocks of {max_length} tokens do not fit {name}. Use `max_length` {limit} or less.")
    recipe = CONTINUING[settings.recipe][nearest_size(config)]
    usual_length = min(limit, load_tokenizer(name).model_max_length)
    if settings.fit_vocabulary and settings.recipe == "fast":
        recipe, usual_length = fitting(recipe), min(usual_length, FITTING_LENGTH)
    return replace(recipe, max_length=max_length or usual_length)


def _check_agrees_with_prepared(settings: PretrainSettings, prepared: Prepared) -> None:
    stored = {**prepared.report, "vocab_size": len(prepared.tokenizer)}
    for name in ("packing", "max_length", "vocab_size", "text", "encoding", "document"):
        if getattr(settings, name) not in (None, stored.get(name)):
            was = f" with `{name}` {stored[name]}" if name in stored else ""
            raise InputError(f"The corpus is already prepared{was}. Leave `{name}` out, or prepare it anew.")


def check_keeps_ids(old: PreTrainedTokenizerBase, new: PreTrainedTokenizerBase, model_name: str) -> None:
    vocabulary = new.get_vocab()
    if moved := sorted((i, token) for token, i in old.get_vocab().items() if vocabulary.get(token) != i):
        raise InputError(
            f"{new.name_or_path} does not keep the ids of {model_name}'s tokenizer ({moved[0][1]!r} is no longer "
            f"{moved[0][0]}), so the weights would mean other tokens. Use that model's tokenizer, or train one with "
            f"`extend` {model_name}."
        )
