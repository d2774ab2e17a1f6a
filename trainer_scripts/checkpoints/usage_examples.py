"""Python that uses a trained model, for its card and for the closing message."""

PLUGIN = "import modeling_roberta_repro  # Or, without the package, pass trust_remote_code=True.\n"
OLDER_RELEASES = """
`trust_remote_code` needs Transformers 5.4 or later. For an older one, make a plain copy with
`roberta-repro export MODEL --to roberta --out DIR`.
"""
# By task: what to import from Transformers, and the code.
USES = {
    "fill-mask": ("pipeline", 'print(pipeline("fill-mask", model=name)("This is a <mask>."))'),
    "classify": ("pipeline", 'print(pipeline("text-classification", model=name)({text}, top_k=None))'),
    "regress": ("pipeline", 'print(pipeline("text-classification", model=name)({text}, function_to_apply="none"))'),
    "tag": (
        "pipeline",
        'print(pipeline("token-classification", model=name, aggregation_strategy="first")("Ada lives in London"))',
    ),
    "qa": (
        "AutoModelForQuestionAnswering, AutoTokenizer",
        """tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForQuestionAnswering.from_pretrained(name)
inputs = tokenizer("Where does Ada live?", "Ada lives in London.", return_tensors="pt")
output = model(**inputs)
print(tokenizer.decode(inputs["input_ids"][0, output.start_logits.argmax() : output.end_logits.argmax() + 1]))""",
    ),
    "choice": (
        "AutoModelForMultipleChoice, AutoTokenizer",
        """tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForMultipleChoice.from_pretrained(name)
inputs = tokenizer(["It rained, so"] * 2, ["we got wet.", "we got a tan."], padding=True, return_tensors="pt")
print(model(**{{key: rows[None] for key, rows in inputs.items()}}).logits.softmax(-1))""",
    ),
}


def loading_example(name: str, model_type: str, task: str = "fill-mask", pairs: bool = False) -> str:
    imports, code = USES[task]
    text = '{"text": "The first text.", "text_pair": "The second."}' if pairs else '"Your text."'
    return (
        f"{'' if model_type == 'roberta' else PLUGIN}from transformers import {imports}\n\n"
        f"{model_line(name)}\n{code.format(text=text)}"
    )


def model_line(name: str) -> str:
    return f"name = {name!r}"
