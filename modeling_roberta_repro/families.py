"""The families of checkpoints that hold this encoder, and their heads, as a table. Other files only look rows up.

Every family is read into RoBERTa's modules, under RoBERTa's names for weights and config fields. To add one, add a
row to `FAMILIES`. This file needs no torch, so the native engine reads it too.
"""

import re
from typing import Any, Literal, NamedTuple

OUR_TYPE = "roberta-repro"


class Step(NamedTuple):
    """One step of a head."""

    kind: Literal["linear", "norm", "activation", "dropout"]
    name: str  # Our module, or the activation ("hidden_act" is the layers' own), or the config's field for the dropout.
    outputs: str | int = 0  # For a linear layer, its number of outputs, or the config's field that has it.


Head = tuple[Step, ...]


def sequence_head(activation: str, dropout: str = "classifier_dropout", drops_input: bool = False) -> Head:
    dense = Step("linear", "classifier.dense", "hidden_size")
    out = Step("linear", "classifier.out_proj", "num_labels")
    steps = (dense, Step("activation", activation), Step("dropout", dropout), out)
    return (Step("dropout", dropout), *steps) if drops_input else steps


def choice_head(activation: str, dropout: str) -> Head:
    dense = Step("linear", "pooler.dense", "hidden_size")
    return dense, Step("activation", activation), Step("dropout", dropout), Step("linear", "classifier", 1)


def token_head(dropout: str) -> Head:
    return Step("dropout", dropout), Step("linear", "classifier", "num_labels")


def language_head(activation: str, width: str = "hidden_size") -> Head:
    dense = Step("linear", "lm_head.dense", width)
    decoder = Step("linear", "lm_head.decoder", "vocab_size")
    return dense, Step("activation", activation), Step("norm", "lm_head.layer_norm"), decoder


# RoBERTa's, by the end of their class's name. Of the heads whose weights a checkpoint has, the first is its own.
HEADS: dict[str, Head] = {
    "ForSequenceClassification": sequence_head("tanh", drops_input=True),
    "ForQuestionAnswering": (Step("linear", "qa_outputs", "num_labels"),),
    "ForMultipleChoice": choice_head("tanh", "hidden_dropout_prob"),
    "ForTokenClassification": token_head("classifier_dropout"),
    "ForMaskedLM": language_head("gelu"),
    "Model": (),
}


class Family(NamedTuple):
    """A model type of Transformers'. The defaults are BERT's."""

    class_prefix: str  # How the names of Transformers' classes for it begin.
    defaults: dict[str, Any]  # What its config means by a field that it leaves out, under our names.
    heads: dict[str, Head]
    # Parts of its weights' names, with ours. A family that has any is saved under them, as its own type.
    names: dict[str, str] = {}
    names_by_head: dict[str, dict[str, str]] = {}  # Those that depend on the head.
    unused_weights: tuple[str, ...] = ()  # How the names begin of those that only its pretraining needed.
    fields: dict[str, str] = {}  # The fields of its config that have other names, with ours.
    fixed: dict[str, Any] = {}  # Our fields that its config lacks, with the values that its code has built in.
    required: dict[str, Any] = {}  # Its fields of which only this value can be computed here.
    tokenizer_class: str = "BertTokenizer"  # Unless the checkpoint names one.
    embedding_size: str = "hidden_size"  # The field with the width of its embeddings. A narrower one is projected.
    counts_from_padding: bool = False  # Whether positions count from just past the padding id, and not from 0.
    has_pooler: bool = True  # Whether its bare encoder has one.
    drops_attention_output: bool = True

    def our_name(self, key: str, head: str) -> str:
        """The name that a stored weight has here, in a model whose class name ends in `head`."""
        return _renamed(key, self.renamings(head))

    def stored_name(self, key: str, head: str) -> str:
        return _renamed(key, {ours: theirs for theirs, ours in reversed(self.renamings(head).items())})

    def renamings(self, head: str) -> dict[str, str]:
        """Their parts of names with ours, the longest first."""
        own = next((names for ending, names in self.names_by_head.items() if head.endswith(ending)), {})
        return dict(sorted((own | self.names).items(), key=lambda pair: -len(pair[0])))


_USUAL = {"max_position_embeddings": 512, "type_vocab_size": 2, "layer_norm_eps": 1e-12}
_WORDPIECE = _USUAL | {"vocab_size": 30522, "pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
_OUT_PROJ = {"classifier.weight": "classifier.out_proj.weight", "classifier.bias": "classifier.out_proj.bias"}
_ROBERTA = Family("Roberta", _USUAL, HEADS, tokenizer_class="RobertaTokenizer", counts_from_padding=True)

FAMILIES = {
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA._replace(class_prefix="XLMRoberta", tokenizer_class="XLMRobertaTokenizer"),
    "camembert": _ROBERTA._replace(class_prefix="Camembert", tokenizer_class="CamembertTokenizer"),
    "bert": Family(
        "Bert",
        _WORDPIECE,
        HEADS | {"ForSequenceClassification": sequence_head("tanh"), "ForMaskedLM": language_head("hidden_act")},
        names={
            "bert": "roberta",
            "cls.predictions.transform.dense": "lm_head.dense",
            "cls.predictions.transform.LayerNorm": "lm_head.layer_norm",
            "cls.predictions.decoder": "lm_head.decoder",
            "cls.predictions.bias": "lm_head.bias",
        },
        names_by_head={
            "ForSequenceClassification": {
                "bert.pooler.dense": "classifier.dense",
                "pooler.dense": "classifier.dense",
                **_OUT_PROJ,
            }
        },
        unused_weights=("cls.seq_relationship.",),
    ),
    "distilbert": Family(
        "DistilBert",
        _WORDPIECE | {"num_hidden_layers": 6, "qa_dropout": 0.1, "seq_classif_dropout": 0.2},
        HEADS
        | {
            "ForSequenceClassification": sequence_head("relu", "seq_classif_dropout"),
            "ForQuestionAnswering": (Step("dropout", "qa_dropout"), *HEADS["ForQuestionAnswering"]),
            "ForMultipleChoice": choice_head("relu", "seq_classif_dropout"),
            "ForTokenClassification": token_head("hidden_dropout_prob"),
            "ForMaskedLM": language_head("hidden_act"),
        },
        names={
            "distilbert": "roberta",
            "transformer": "encoder",
            "attention.q_lin": "attention.self.query",
            "attention.k_lin": "attention.self.key",
            "attention.v_lin": "attention.self.value",
            "attention.out_lin": "attention.output.dense",
            "sa_layer_norm": "attention.output.LayerNorm",
            "ffn.lin1": "intermediate.dense",
            "ffn.lin2": "output.dense",
            "output_layer_norm": "output.LayerNorm",
            "vocab_transform": "lm_head.dense",
            "vocab_layer_norm": "lm_head.layer_norm",
            "vocab_projector": "lm_head.decoder",
        },
        names_by_head={
            "ForSequenceClassification": {"pre_classifier": "classifier.dense", **_OUT_PROJ},
            "ForMultipleChoice": {"pre_classifier": "roberta.pooler.dense"},
        },
        fields={
            "dim": "hidden_size",
            "n_layers": "num_hidden_layers",
            "n_heads": "num_attention_heads",
            "hidden_dim": "intermediate_size",
            "activation": "hidden_act",
            "dropout": "hidden_dropout_prob",
            "attention_dropout": "attention_probs_dropout_prob",
        },
        fixed={"type_vocab_size": 0, "layer_norm_eps": 1e-12, "classifier_dropout": None},
        has_pooler=False,
        drops_attention_output=False,
    ),
    "electra": Family(
        "Electra",
        _WORDPIECE
        | {"embedding_size": 128, "hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 1024}
        | {"summary_last_dropout": 0.1},
        HEADS
        | {
            "ForSequenceClassification": sequence_head("gelu", drops_input=True),
            "ForMultipleChoice": choice_head("gelu", "summary_last_dropout"),
            "ForMaskedLM": language_head("gelu", "embedding_size"),
        },
        names={
            "electra": "roberta",
            "embeddings_project": "embeddings.projection",
            "generator_predictions.dense": "lm_head.dense",
            "generator_predictions.LayerNorm": "lm_head.layer_norm",
            "generator_lm_head": "lm_head.decoder",
        },
        names_by_head={"ForMultipleChoice": {"sequence_summary.summary": "roberta.pooler.dense"}},
        unused_weights=("discriminator_predictions.",),
        required={"summary_type": "first", "summary_use_proj": True, "summary_activation": "gelu"},
        embedding_size="embedding_size",
        has_pooler=False,
    ),
}


def family_of(config: Any) -> Family:
    return FAMILIES[getattr(config, "encoder_family", "roberta")]


def our_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields of a config.json under our names, completed as Transformers' own config for its type would be."""
    if isinstance(ends := fields.get("eos_token_id"), list):  # Only generating text has a use for several.
        fields = fields | {"eos_token_id": next(iter(ends), None)}
    if (model_type := str(fields.get("model_type"))) not in FAMILIES:
        return fields
    family = FAMILIES[model_type]
    renamed = {ours: fields[theirs] for theirs, ours in family.fields.items() if theirs in fields}
    found = family.defaults | {name: x for name, x in fields.items() if name not in family.fields} | renamed
    if not family.counts_from_padding and found["pad_token_id"] is None:
        found["pad_token_id"] = 0
    return found | family.fixed | ({"encoder_family": model_type} if family.names else {})


def stock_fields(fields: dict[str, Any], family: Family) -> dict[str, Any]:
    """The other way: our config's fields, as the family's own config takes them."""
    theirs = {ours: name for name, ours in family.fields.items()}
    return {theirs.get(name, name): value for name, value in fields.items() if name not in family.fixed}


def unsupported_field(fields: dict[str, Any]) -> str | None:
    """A setting of a config that asks for something other than this encoder and these heads compute."""
    required = {"is_decoder": False, "add_cross_attention": False, "position_embedding_type": "absolute"}
    required |= FAMILIES[fields.get("encoder_family", "roberta")].required
    return next((name for name, value in required.items() if fields.get(name) not in (None, value)), None)


def embedding_size(config: Any) -> int:
    return int(getattr(config, family_of(config).embedding_size))


def position_origin(config: Any) -> int:
    """The number before the first position. A token that has this id takes no position."""
    return int(config.pad_token_id) if family_of(config).counts_from_padding else -1


def longest_sequence(config: Any) -> int:
    """How many tokens fit the position table."""
    return int(config.max_position_embeddings - position_origin(config) - 1)


def _renamed(key: str, renamings: dict[str, str]) -> str:
    if not renamings:
        return key
    parts = "|".join(map(re.escape, sorted(renamings, key=len, reverse=True)))
    return re.sub(rf"\b({parts})\b", lambda part: renamings[part[0]], key)
