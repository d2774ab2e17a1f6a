"""The commands that need the full install: those that train or prepare for it, and `verify`."""

from collections.abc import Callable
from typing import Any

from torch import distributed

from tokenization.errors import InputError, quote

from ..checkpoints.description import describe
from ..checkpoints.upload import UploadFailed
from ..checkpoints.usage import example_code
from ..checkpoints.verify import verify
from ..finetuning.report import Finetuned
from ..finetuning.run import FinetuningRun
from ..hardware import choose_device
from ..machine import why_no_compiled_kernels
from ..pretraining.prepare import prepare, train_tokenizer
from ..pretraining.report import Pretrained
from ..pretraining.run import PretrainingRun
from ..settings import (
    FinetuneSettings,
    PrepareSettings,
    PretrainSettings,
    ShrinkSettings,
    TokenizerSettings,
    VerifySettings,
)
from ..shrinking.report import Shrunk
from ..shrinking.run import ShrinkingRun
from .console import Console
from .parser import settings_of
from .process import keep_freed_memory
from .quickstart import quickstart
from .trainer_flags import parse_trainer_flags


def run(command: str, console: Console, flags: dict[str, Any], trainer_flags: list[str]) -> None:
    training_arguments = parse_trainer_flags(trainer_flags, command) if trainer_flags else None
    try:
        HANDLERS[command](console, *settings_of(command, flags | {"training_arguments": training_arguments}))
    except UploadFailed as failure:
        console.show(failure.result)
        raise
    finally:
        if distributed.is_available() and distributed.is_initialized():
            distributed.destroy_process_group()


def _tokenizer(console: Console, settings: TokenizerSettings) -> None:
    report = train_tokenizer(settings)
    start = f" --from {quote(settings.extend)}" if settings.extend else ""
    console.show(report, f"Next: roberta-repro pretrain CORPUS{start} --tokenizer {quote(report.out)} --out MODEL")


def _prepare(console: Console, settings: PrepareSettings) -> None:
    report = prepare(settings)
    console.show(report, f"Next: roberta-repro pretrain {quote(report.out)} --out MODEL")


def _pretrain(console: Console, settings: PretrainSettings) -> None:
    result, advice = PretrainingRun(settings, keep_freed_memory).train_or_estimate(), ""
    if isinstance(result, Pretrained):
        command = f'roberta-repro fill-mask {quote(result.out)} "This is a <mask>."'
        advice = _next_step(result, "Try it", command, shows_python=True)
    console.show(result, advice)


def _finetune(console: Console, settings: FinetuneSettings) -> None:
    result = FinetuningRun(settings, keep_freed_memory).carry_out()
    command = f"roberta-repro predict {quote(result.out)} FILE"
    console.show(result, _next_step(result, "Use it", command, shows_python=True))


def _shrink(console: Console, settings: ShrinkSettings) -> None:
    result = ShrinkingRun(settings, keep_freed_memory).carry_out()
    console.show(result, _next_step(result, "Serve it", f"roberta-repro serve {quote(result.out)}"))


def _verify(console: Console, settings: VerifySettings) -> None:
    result = verify(settings)
    console.show(result, why_no_compiled_kernels() if choose_device(settings.device).type == "cpu" else "")
    if not result.passed:
        raise InputError(result.failure)


def _next_step(result: Pretrained | Finetuned | Shrunk, lead: str, command: str, shows_python: bool = False) -> str:
    lead = "Mind the warnings above. To try it as it is" if result.doubts() else lead
    python = f"\n\nOr in Python:\n\n{example_code(describe(result.out), result.out)}" if shows_python else ""
    return f"{lead}:\n\n{command}{python}"


HANDLERS: dict[str, Callable[..., None]] = {
    "quickstart": quickstart,
    "finetune": _finetune,
    "shrink": _shrink,
    "pretrain": _pretrain,
    "tokenizer": _tokenizer,
    "prepare": _prepare,
    "verify": _verify,
}
