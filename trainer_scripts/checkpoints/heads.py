"""Which head a checkpoint holds. Its weights decide, since its config may name any class, or none."""

import logging
import re

from tokenization.errors import InputError

from .config import Config, families
from .weights import stored_shapes

log = logging.getLogger(__name__)

# For each head, the modules that tell it. Other heads may have a pooler too, and a decoder may be tied.
HEAD_MODULES = {
    head: {step.name for step in steps if step.kind == "linear"} - {"pooler.dense", "lm_head.decoder"}
    for head, steps in families.HEADS.items()
}
PRETRAINED = re.compile(r"(roberta\.)?(embeddings|encoder|pooler)\.|lm_head\.")
CLASS_PREFIXES = ["RobertaRepro", *(family.class_prefix for family in families.FAMILIES.values())]
KNOWN_CLASS = re.compile(rf"({'|'.join(CLASS_PREFIXES)})({'|'.join(HEAD_MODULES)})")
SEQUENCE_HEAD = "ForSequenceClassification"

Shapes = dict[str, tuple[int, ...]]


def head_of(name: str, config: Config) -> str:
    """The name of a checkpoint's head, as a key of `HEAD_MODULES`.

    Trained weights that this head would not read are an error, unless Transformers' own class passes them over too.
    """
    shapes, named = weight_shapes(name, config), (config.architectures or [""])[0]
    modules = {key.rpartition(".")[0] for key in shapes}
    present = [head for head, needed in HEAD_MODULES.items() if needed <= modules and _fits(head, named, shapes)]
    head = next((head for head in present if head != "Model" and named.endswith(head)), present[0])
    if unread := [key for key in task_weights(shapes) if key.rpartition(".")[0] not in HEAD_MODULES[head]]:
        if not KNOWN_CLASS.fullmatch(named) or not named.endswith(head):
            raise InputError(
                f"{name} has a head of its own making, with weights such as {unread[0]}, which cannot be run here. "
                "Use the code that trained it, or use only its encoder, to embed or to fine-tune."
            )
        log.warning(f"{name} has weights that {named} does not read, such as {unread[0]}. They are left out.")
    return head


def weight_shapes(name: str, config: Config) -> Shapes:
    """The shape of each stored weight, by the name that it has here."""
    shapes, family, head = stored_shapes(name, config), families.family_of(config), (config.architectures or [""])[0]
    # Several heads may be stored under the same names. Where no class is named, the commonest is tried.
    if not head and all(
        family.stored_name(f"{x}.weight", SEQUENCE_HEAD) in shapes for x in HEAD_MODULES[SEQUENCE_HEAD]
    ):
        head = SEQUENCE_HEAD
    return {family.our_name(key, head): x for key, x in shapes.items() if not key.startswith(family.unused_weights)}


def task_weights(shapes: Shapes) -> list[str]:
    """The names of the weights that pretraining does not make."""
    return sorted(key for key in shapes if not PRETRAINED.match(key))


def _fits(head: str, named: str, shapes: Shapes) -> bool:
    """Tell apart the heads that are one layer called `classifier`: for tokens, for choices, or the user's own."""
    if HEAD_MODULES[head] != {"classifier"} or named.endswith(head):
        return True
    if "Sequence" in named:
        return False
    has_pooler = any(key.startswith(("pooler.", "roberta.pooler.")) for key in shapes)
    return (
        has_pooler and shapes.get("classifier.weight", ())[:1] == (1,)
        if head == "ForMultipleChoice"
        else not has_pooler
    )
