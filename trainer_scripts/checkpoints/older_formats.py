"""What earlier releases stored, turned into what this one stores. No other module compares format versions.

A finished model keeps its answers. An unfinished run goes on from its weights, optimizer and step under today's rules.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from roberta_kernels.model import WORDS, as_fp32
from tokenization.errors import InputError
from tokenization.saved_tokenizer import SavedTokenizer, control_id

from .config import FINETUNING, INT8_TYPE, OUR_TYPE, QUANTIZATION, Config, families
from .provenance import FORMAT_VERSION, PROVENANCE, Provenance
from .weights import read_weights, weight_files

SAMPLED_WORDS = 1000
# For each kind of run's record, the fields that its plan has gained, with what a run without them did.
PLAN_DEFAULTS: dict[str, dict[str, Any]] = {
    "run.json": {
        "mask_share": 0.15,
        "decay_share": None,
        "long_share": None,
        "word_factor": 1.0,
        "fit_vocabulary": False,
        "bpe_dropout": 0.0,
    },
    "finetune.json": {
        **dict.fromkeys(["windows", "calibrate", "few_shot", "chooses_epoch", "trains_used_rows"], False),
        **dict.fromkeys(["head_rate_factor", "word_rate_factor", "layer_decay"], 1.0),
        **dict.fromkeys(["template", "label_words"], None),
        "class_weights": "none",
    },
    "shrink.json": {"student": None},
}


@dataclass(frozen=True)
class OlderRun:
    """A run that began under an earlier release. Its checkpoints fit only the model that it built then.

    That model has none of an embedder's text settings, and takes a layer that only pools for an ordinary one.
    """

    keeps_head: bool  # Whether it could go on from the head of a fine-tuned model.
    knows_its_rows: bool  # Whether the rows that it held out can be found again. Otherwise none can be scored.


def older_run(version: int) -> OlderRun | None:
    """For a run that began under this format version. None if that is today's."""
    return None if version == FORMAT_VERSION else OlderRun(keeps_head=version == 3, knows_its_rows=version == 3)


def migrated_record(name: str, stored: dict[str, Any]) -> dict[str, Any]:
    """The fields of the run's record in the file `name`."""
    record = {"version": 2, **stored, "plan": PLAN_DEFAULTS[name] | stored["plan"]}
    if name == "finetune.json" and record["version"] < FORMAT_VERSION:
        plan, requested = record["plan"], record["requested"]
        requested["calibrate"] = requested.get("calibrate") or None  # False stood for not given.
        # Today's tokens serve as well, unless the checkpoint holds only the embeddings of the old ones.
        if plan["few_shot"] or not plan["trains_used_rows"]:
            record["data_digest"] = None
    return record


def estimated_clock(step: int, steps: int, seconds: float) -> dict[str, float]:
    """The state of a run's clock, for a checkpoint of version 1. That has none, and fixed its steps beforehand."""
    return {"seconds": seconds * step / steps}


def check_is_not_newer(name: str, config: Config) -> None:
    for field in (PROVENANCE, FINETUNING, *([QUANTIZATION] if config.model_type == INT8_TYPE else [])):
        if (version := _version_in(config, field)) and version not in range(FORMAT_VERSION + 1):
            raise InputError(f"{name} was written by a later release. Upgrade roberta-repro.")


def stored_task(config: Config) -> dict[str, Any]:
    """What `finetune` stored of its task. Version 3 had `few_shot` here, which the provenance now tells."""
    stored = getattr(config, FINETUNING, None) or {}
    return {key: value for key, value in stored.items() if key not in ("format_version", "few_shot")}


def was_marked_few_shot(config: Config) -> bool:
    """An `OlderRun` froze the head of such a model, even of a student that had only inherited the mark."""
    return bool((getattr(config, FINETUNING, None) or {}).get("few_shot"))


def older_provenance(name: str, config: Config, tokenizer: Callable[[], SavedTokenizer]) -> Provenance:
    """For a config without the field `PROVENANCE`. Most such models were made elsewhere.

    Ours stored little of it before version 4. So here, and nowhere else, it is read off the tokenizer and the weights.
    """
    finetuned = _version_in(config, FINETUNING)
    version = finetuned or _version_in(config, "pretraining")
    # Before version 3, only its type or the record of its run told that a pretrained model was ours.
    if not (version or config.model_type == OUR_TYPE or Path(name, "_work/run.json").is_file()):
        return Provenance()
    weights = read_weights(name, weight_files(name, config)).arrays

    def weight(*endings: str) -> np.ndarray:
        return next((array for key, array in weights.items() if key.endswith(endings)), np.ones((2, 2)))

    follows_tokenizer = version in (3, 4)
    if not finetuned:
        is_trainable_roberta = not families.family_of(config).names and config.model_type != INT8_TYPE
        words = as_fp32(weight(f"{WORDS}.weight")[:SAMPLED_WORDS]) if is_trainable_roberta else np.zeros(1)
        are_long = bool(words.std() > 2 * getattr(config, "initializer_range", 0.02))
        return Provenance("ours" if follows_tokenizer else "roberta", has_long_word_vectors=are_long)
    last = config.num_hidden_layers - 1
    head = weight("classifier.dense.weight", "pooler.dense.weight")
    return Provenance(
        "ours" if follows_tokenizer else "roberta",
        has_template=tokenizer().backend_tokenizer.encode("a").ids[0] == control_id(tokenizer(), "mask"),
        pooling_layer=None if weight(f"layer.{last}.attention.self.query.weight").any() else last,
        has_fixed_head=head.ndim == 2 and bool(np.count_nonzero(head) == np.count_nonzero(head.diagonal())),
        has_unrecorded_rows=True,
    )


def _version_in(config: Config, field: str) -> Any:
    stored = getattr(config, field, None)
    return stored.get("format_version") if isinstance(stored, dict) else None
