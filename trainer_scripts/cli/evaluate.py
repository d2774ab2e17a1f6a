"""The `evaluate` command."""

from argparse import Namespace

from ..inference.batching import load_for_inference
from ..inference.predictor import load_task, read_examples, score_examples
from ..reports import show_scores
from ..results import Result


def run(options: Namespace) -> Result:
    task = load_task(options.model)
    _, examples = read_examples(task, options.file, options, "evaluate")
    fields = {"task": task.name, **score_examples(load_for_inference(options), task, examples)}
    return Result(fields, text=show_scores(fields))
