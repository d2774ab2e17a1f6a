"""The commands that run or export a model. Each takes its settings, calls the Python API, and shows the result.

Their imports are most of the time to a first answer, so each command imports what only it needs.
"""

from collections.abc import Callable
from typing import Any

from tokenization.errors import InputError, needs_full_install, quote

from ..declarations import declared
from ..settings import (
    EvaluateSettings,
    ExportSettings,
    FillSettings,
    LanguageSettings,
    LoadSettings,
    PredictorSettings,
    ReviewSettings,
    ServeSettings,
)
from .console import Console
from .parser import settings_of
from .process import collect_garbage_as_usual, fit_threads_to_cores, leave_blas_one_thread


def run(command: str, console: Console, flags: dict[str, Any], trainer_flags: list[str]) -> None:
    fit_threads_to_cores()
    if command in HANDLERS:
        leave_blas_one_thread()
        HANDLERS[command](console, *settings_of(command, flags))
        return
    with needs_full_install(command):
        from . import training
    collect_garbage_as_usual()
    training.run(command, console, flags, trainer_flags)


def _evaluate(console: Console, model: PredictorSettings, rows: EvaluateSettings) -> None:
    from ..checkpoints.description import describe
    from ..inference.masked_lm import MaskedLM
    from ..inference.predictor import Predictor

    if describe(model.model).head != MaskedLM.head:
        console.show(Predictor(model).evaluate(rows))
        return
    given = {name for name, value in rows.given(*vars(rows)).items() if value is not None}
    if for_labels := given - {setting.name for setting in declared(LanguageSettings)}:
        raise InputError(
            f"{model.model} is not fine-tuned, so it is scored on text, or on minimal pairs in the columns "
            f"sentence_good and sentence_bad. Leave out `{min(for_labels)}`."
        )
    console.show(MaskedLM(model).evaluate(LanguageSettings.of(rows)))


def _review(console: Console, settings: ReviewSettings) -> None:
    with needs_full_install("review"):
        from ..labelling.review import review

    collect_garbage_as_usual()
    result = review(settings)
    advice = f"Open {quote(result.out)}, fill in or correct the labels of the marked rows, and give it to review again"
    console.show(result, f"{advice}, or to finetune." if result.to_label or result.to_check else "")


def _fill_mask(console: Console, model: LoadSettings, text: FillSettings) -> None:
    from ..inference.masked_lm import MaskedLM

    console.show(MaskedLM(model).fill(text))  # type: ignore[arg-type]


def _streaming(function: str) -> Callable[..., None]:
    def handle(*arguments: Any) -> None:
        from . import streaming

        getattr(streaming, function)(*arguments)

    return handle


def _serve(console: Console, model: PredictorSettings, settings: ServeSettings) -> None:
    from .serve import serve

    serve(console, model, settings)


def _export(console: Console, settings: ExportSettings) -> None:
    from ..checkpoints.description import describe
    from ..checkpoints.export import export

    result, advice = export(settings), ""
    if result.format == "roberta":
        auto_class = "AutoModel" + describe(result.out).head.removeprefix("Model")
        advice = f"Transformers alone loads it, with {auto_class}.from_pretrained({result.out!r})."
    if result.format == "int8":
        advice = f"Give it to any command that runs a model, as in: roberta-repro serve {quote(result.out)}"
    console.show(result, advice)


HANDLERS: dict[str, Callable[..., None]] = {
    "review": _review,
    "evaluate": _evaluate,
    "predict": _streaming("predict_rows"),
    "serve": _serve,
    "embed": _streaming("embed_rows"),
    "fill-mask": _fill_mask,
    "score": _streaming("score_rows"),
    "export": _export,
}
