"""The provenance of a model that we saved before format version 4, which stored little of it.

So here, and nowhere else, it is read off the tokenizer and the weights.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from roberta_kernels.model import WORDS, as_fp32
from tokenization.saved_tokenizer import SavedTokenizer, control_id

from .config import FINETUNING, INT8_TYPE, OUR_TYPE, Config, families
from .provenance import Provenance, check_version
from .weights import read_weights, weight_files

SAMPLED_WORDS = 1000


def older_provenance(name: str, config: Config, tokenizer: Callable[[], SavedTokenizer]) -> Provenance:
    """For a config without the field `PROVENANCE`. Most such models were made elsewhere."""
    finetuned = check_version(name, getattr(config, FINETUNING, None))
    version = finetuned or check_version(name, getattr(config, "pretraining", None))
    # Before version 3, only its type or the record of its run told that a pretrained model was ours.
    if not (version or config.model_type == OUR_TYPE or Path(name, "_work/run.json").is_file()):
        return Provenance()
    weights = read_weights(name, weight_files(name, config)).arrays

    def weight(*endings: str) -> np.ndarray:
        return next((array for key, array in weights.items() if key.endswith(endings)), np.ones((2, 2)))

    follows_tokenizer = bool(version and version >= 3)
    if not finetuned:
        is_trainable_roberta = not families.is_bert(config) and config.model_type != INT8_TYPE
        words = as_fp32(weight(f"{WORDS}.weight")[:SAMPLED_WORDS]) if is_trainable_roberta else np.zeros(1)
        are_long = bool(words.std() > 2 * getattr(config, "initializer_range", 0.02))
        return Provenance("ours" if follows_tokenizer else "roberta", has_long_word_vectors=are_long)
    last = config.num_hidden_layers - 1
    head = weight("classifier.dense.weight", "pooler.dense.weight")
    return Provenance(
        "ours" if follows_tokenizer else "roberta",
        has_template=tokenizer().backend_tokenizer.encode("a").ids[0] == control_id(tokenizer(), "mask"),
        pooling_layer=None if weight(f"layer.{last}.attention.self.query.weight").any() else last,
        has_fixed_head=head.ndim == 2 and np.count_nonzero(head) == np.count_nonzero(head.diagonal()),
        has_unrecorded_rows=True,
    )
