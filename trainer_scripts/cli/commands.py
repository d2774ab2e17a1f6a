"""Each command is one call into the API, and one `show`."""

import shlex
from collections.abc import Callable
from typing import Any

from torch import distributed

import trainer_scripts as api
from tokenization.errors import InputError

from ..checkpoints.card import fill_mask_example
from ..checkpoints.loading import saved_head
from ..checkpoints.upload import UploadFailed
from ..hardware import choose_device, why_no_compiled_kernels
from ..isolation import quiet
from ..runs.run import BEFORE_TRAINING
from ..tasks.shared.registry import load_task
from .console import Console
from .process import fit_threads_to_cores, keep_freed_memory
from .quickstart import quickstart
from .serve import serve
from .streaming import embed_rows, predict_rows, score_rows, unloaded
from .trainer_flags import parse_trainer_flags


def run(command: str, console: Console, keywords: dict[str, Any], trainer_flags: list[str]) -> None:
    fit_threads_to_cores()
    BEFORE_TRAINING[:] = [keep_freed_memory]
    try:
        COMMANDS[command](console, **keywords, **(parse_trainer_flags(trainer_flags, command) if trainer_flags else {}))
    except UploadFailed as failure:
        console.show(failure.result)
        raise
    finally:
        BEFORE_TRAINING.clear()
        if distributed.is_available() and distributed.is_initialized():
            distributed.destroy_process_group()


def _lead(result: Any, usual: str) -> str:
    return "Mind the warnings above. To try it as it is" if result.doubts() else usual


def _tokenizer(console: Console, corpus: list[str], **keywords: Any) -> None:
    report = api.train_tokenizer(*corpus, **keywords)
    start = f" --from {shlex.quote(keywords['extend'])}" if keywords["extend"] else ""
    console.show(
        report, f"Next: roberta-repro pretrain CORPUS{start} --tokenizer {shlex.quote(report.out)} --out MODEL"
    )


def _prepare(console: Console, corpus: list[str], **keywords: Any) -> None:
    report = api.prepare(*corpus, **keywords)
    console.show(report, f"Next: roberta-repro pretrain {shlex.quote(report.out)} --out MODEL")


def _pretrain(console: Console, corpus: list[str], **keywords: Any) -> None:
    result, out = api.pretrain(*corpus, **keywords), str(keywords["out"])
    command = f'roberta-repro fill-mask {shlex.quote(out)} "This is a <mask>."'
    code = fill_mask_example(out, keywords["save_as"])
    console.show(
        result, "" if keywords["dry_run"] else f"{_lead(result, 'Try it')}:\n\n{command}\n\nOr in Python:\n\n{code}"
    )


def _finetune(console: Console, **keywords: Any) -> None:
    result = api.finetune(**keywords)
    lead = _lead(result, "Use it")
    command = f"roberta-repro predict {shlex.quote(result.out)} FILE"
    with quiet():
        code = load_task(result.out).example_code(result.out, keywords["save_as"])
    console.show(result, f"{lead}:\n\n{command}\n\nOr in Python:\n\n{code}")


def _shrink(console: Console, **keywords: Any) -> None:
    result = api.shrink(**keywords)
    lead = _lead(result, "Serve it")
    console.show(result, f"{lead}:\n\nroberta-repro serve {shlex.quote(result.out)}")


def _evaluate(console: Console, model: str, file: str, device: str, precision: str, **columns: Any) -> None:
    console.show(unloaded(api.Predictor, model, device, precision).evaluate(file, **columns))


def _fill_mask(console: Console, model: str, text: str, device: str, precision: str, **keywords: Any) -> None:
    console.show(unloaded(api.MaskedLM, model, device, precision).fill(text, **keywords))


def _verify(console: Console, **keywords: Any) -> None:
    result = api.verify(**keywords)
    console.show(result, why_no_compiled_kernels() if choose_device(keywords["device"]).type == "cpu" else "")
    if not result.passed:
        raise InputError(result.failure)


def _export(console: Console, **keywords: Any) -> None:
    result, advice = api.export(**keywords), ""
    if result.format == "roberta":
        auto_class = "AutoModel" + saved_head(result.out).removeprefix("Model")
        advice = f"Stock Transformers loads it with {auto_class}.from_pretrained({result.out!r})."
    console.show(result, advice)


COMMANDS: dict[str, Callable[..., None]] = {
    "quickstart": quickstart,
    "tokenizer": _tokenizer,
    "prepare": _prepare,
    "pretrain": _pretrain,
    "finetune": _finetune,
    "shrink": _shrink,
    "evaluate": _evaluate,
    "predict": predict_rows,
    "embed": embed_rows,
    "score": score_rows,
    "fill-mask": _fill_mask,
    "serve": serve,
    "verify": _verify,
    "export": _export,
}
