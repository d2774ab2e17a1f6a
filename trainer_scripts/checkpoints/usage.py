"""The few lines of Python that use a saved model, for its card and for the end of a command's output."""

from typing import NamedTuple

from .config import OUR_TYPE
from .description import Description

PLUGIN = "import modeling_roberta_repro  # Or, without the package, pass trust_remote_code=True.\n"


class Usage(NamedTuple):
    pipeline_tag: str  # The Hub's name for the task.
    imports: str
    code: str  # It uses `name`, and TEXT stands for an input.


PIPELINE = "from transformers import pipeline"
BY_HEAD = {
    "ForMaskedLM": Usage(
        "fill-mask",
        PIPELINE,
        'fill = pipeline("fill-mask", model=name)\nprint(fill(f"This is a {fill.tokenizer.mask_token}."))',
    ),
    "ForSequenceClassification": Usage(
        "text-classification", PIPELINE, 'print(pipeline("text-classification", model=name)(TEXT, top_k=None))'
    ),
    "ForTokenClassification": Usage(
        "token-classification",
        PIPELINE,
        'print(pipeline("token-classification", model=name, aggregation_strategy="first")(TEXT))',
    ),
    "ForQuestionAnswering": Usage(
        "question-answering",
        "from transformers import AutoModelForQuestionAnswering, AutoTokenizer",
        """tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForQuestionAnswering.from_pretrained(name)
inputs = tokenizer("Where does Ada live?", "Ada lives in London.", return_tensors="pt")
output = model(**inputs)
print(tokenizer.decode(inputs["input_ids"][0, output.start_logits.argmax() : output.end_logits.argmax() + 1]))""",
    ),
    "ForMultipleChoice": Usage(
        "multiple-choice",
        "from transformers import AutoModelForMultipleChoice, AutoTokenizer",
        """tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForMultipleChoice.from_pretrained(name)
inputs = tokenizer(["It rained, so"] * 2, ["we got wet.", "we got a tan."], padding=True, return_tensors="pt")
print(model(**{key: rows[None] for key, rows in inputs.items()}).logits.softmax(-1))""",
    ),
}
OF_AN_EMBEDDER = Usage(
    "feature-extraction", "from trainer_scripts import Embedder", "print(Embedder.from_pretrained(name).embed([TEXT]))"
)
OF_A_CHARACTER_TAGGER = Usage(
    "token-classification",
    "from trainer_scripts import Predictor",
    "# This model tags each character by itself, which Transformers' pipeline cannot do.\n"
    "print(Predictor.from_pretrained(name).predict([TEXT]))",
)


def usage_of(model: Description) -> Usage:
    if model.kind == "embedder":
        return OF_AN_EMBEDDER
    if model.stored_task.get("tags_characters"):
        return OF_A_CHARACTER_TAGGER
    usage = BY_HEAD[model.head]
    if model.config.num_labels == 1:
        usage = usage._replace(code=usage.code.replace("top_k=None", 'function_to_apply="none"'))
    return usage._replace(imports=PLUGIN + usage.imports) if model.config.model_type == OUR_TYPE else usage


def example_code(model: Description, name: str) -> str:
    """For a model that is to be loaded by this `name`."""
    usage = usage_of(model)
    takes_pairs = model.stored_task.get("columns", {}).get("text_pair") or model.cross_encoder.is_saved_by_it
    text = '{"text": "The first text.", "text_pair": "The second."}' if takes_pairs else '"Your text."'
    return f"{usage.imports}\n\n{model_line(name)}\n{usage.code.replace('TEXT', text)}"


def model_line(name: str) -> str:
    return f"name = {name!r}"
