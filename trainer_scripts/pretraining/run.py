"""The `pretrain` command: set up, train, save and upload."""

from argparse import Namespace
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from transformers import TrainingArguments

from tokenization.corpus.prepared import is_prepared, load_prepared
from tokenization.errors import InputError

from ..checkpoints.card import write_model_card
from ..checkpoints.loss_curve import CURVE_FILE, draw_loss_curve
from ..checkpoints.saving import save_model
from ..checkpoints.upload import add_upload
from ..checkpoints.usage_examples import loading_example
from ..cli.allocator import keep_freed_memory
from ..results import Result, list_fields, say
from ..runs.folder import RunFolder
from ..runs.options import check_one_device, trainer_fields, training_arguments
from ..runs.processes import Processes
from ..runs.progress import evaluations
from ..runs.record import RunRecord
from .plan import Plan
from .prepare import quoted
from .run_setup import set_up
from .timing import Timing
from .training import Training


def run(options: Namespace) -> Result | None:
    fields = trainer_fields(options)
    if options.save_every:
        fields["save_steps"] = options.save_every
    # Built early, since it checks the flags and joins the other processes.
    hardware = training_arguments(**{**fields, "output_dir": str(options.out)})
    check_one_device(hardware, options)
    processes, folder = Processes(), RunFolder(options.out)
    with ExitStack() as stack:
        stack.callback(processes.close)
        processes.on_first(lambda: stack.enter_context(folder.claimed()))
        record, data_folder = processes.on_first(lambda: set_up(options, fields, folder, processes.count))
        if record.results is None:
            training = _open_training(record, data_folder, folder, fields, hardware, processes)
            keep_freed_memory()
            if options.dry_run:
                timing = training.time_step()
                plan = _describe(training, record.steps or training.count_steps(timing), timing)
                return Result(plan) if processes.is_first else None
            _train(training, record, folder)
        elif processes.is_first:
            say(f"{folder.path} is already finished.")
        return _closing_result(options, fields, record, folder) if processes.is_first else None


def _open_training(
    record: RunRecord[Plan],
    data_folder: Path,
    folder: RunFolder,
    fields: dict[str, Any],
    hardware: TrainingArguments,
    processes: Processes,
) -> Training:
    if processes.sum([not (is_prepared(data_folder) and folder.work.is_dir())])[0]:
        raise InputError(
            f"Not every machine can see {folder.path} and {data_folder}. Put them on a shared file system."
        )
    data = load_prepared(data_folder)
    checkpoint = processes.on_first(folder.latest_checkpoint)
    if checkpoint and record.data_digest != data.report["digest"]:
        raise InputError(
            f"The blocks in {data_folder} are not the ones that this run began with. Restore that folder, or start a "
            f"new run with --from {checkpoint}."
        )
    return Training(record.plan, data, checkpoint, fields, hardware, processes)


def _train(training: Training, record: RunRecord[Plan], folder: RunFolder) -> None:
    processes = training.processes
    record.steps, record.data_digest = record.steps or training.count_steps(), training.data.report["digest"]
    processes.on_first(lambda: record.write(folder))
    if processes.is_first:
        say(
            f"Resuming from {training.checkpoint}."
            if training.checkpoint
            else list_fields(_describe(training, record.steps))
        )
    history = training.train(record.steps, folder)
    if processes.is_first:
        _save_finished(training, history, record, folder)


def _describe(training: Training, steps: int, timing: Timing | None = None) -> dict[str, Any]:
    plan, division = training.plan, training.division
    fields = {
        "recipe": plan.recipe,
        "size": plan.size,
        "from": plan.start_from,
        "parameters": training.model.num_parameters(),
        "vocab_size": training.model.config.vocab_size,
        "max_length": plan.max_length,
        "steps": steps,
        "batch_size": plan.batch_size,
        "processes": division.processes,
        "micro_batch": division.micro_batch,
        "accumulation": division.accumulation,
        "tokens": round(steps * training.tokens_a_step),
        "passes": round(steps * training.passes_a_step, 3),
        "device": training.hardware.device.type,
        "precision": "bf16" if training.hardware.bf16 else "fp16" if training.hardware.fp16 else "fp32",
    }
    if timing is None:
        return fields
    return {
        **fields,
        **plan.arguments,
        "warmup_steps": training.warmup_steps(steps),
        "dropout": plan.dropout,
        "mask_share": plan.mask_share,
        "memory_gb": round(timing.memory_bytes / 1e9, 2),
        "seconds_per_step": round(timing.step_seconds, 3),
        "expected_seconds": round(steps * timing.step_seconds),
        "expected_duration": _duration(steps * timing.step_seconds),
    }


def _duration(seconds: float) -> str:
    units = {"years": 365 * 86400, "days": 86400, "hours": 3600, "minutes": 60}
    unit = next((unit for unit, length in units.items() if seconds >= 2 * length), "seconds")
    return f"{seconds / units.get(unit, 1):,.1f} {unit}"


def _save_finished(
    training: Training, history: list[dict[str, Any]], record: RunRecord[Plan], folder: RunFolder
) -> None:
    first, last = evaluations(history)[0], evaluations(history)[-1]
    results = {
        **({"masked_loss_before": round(first["eval_masked_loss"], 4)} if first["step"] == 0 else {}),
        "masked_loss": round(last["eval_masked_loss"], 4),
        "unigram_loss": round(last["eval_unigram_loss"], 4),
        "steps": last["step"],
        "tokens_per_second": round(last["tokens_per_second"]),
    }
    described = {**_describe(training, last["step"]), "warmup_steps": training.warmup_steps(last["step"])}
    with folder.new_model() as staging:
        save_model(training.model, training.data.tokenizer, staging, record.plan.save_as)
        draw_loss_curve(history, staging / CURVE_FILE)
        write_model_card(staging, str(folder.path), record.plan, described, training.data.report, results)
        record.files = sorted(file.name for file in staging.iterdir())
    record.results = results
    record.write(folder)


def _closing_result(options: Namespace, fields: dict[str, Any], record: RunRecord[Plan], folder: RunFolder) -> Result:
    assert record.results is not None and record.files is not None
    result = Result({**record.results, "loss_curve": str(folder.path / CURVE_FILE), "out": str(folder.path)})
    result.advice = (
        f'Try it:\n\nroberta-repro fill-mask {quoted(folder.path)} "This is a <mask>."\n\n'
        f"Or in Python:\n\n{loading_example(str(folder.path), record.plan.save_as)}"
    )
    if options.push_to_hub and not options.dry_run:
        add_upload(result, options.push_to_hub, folder.path, record.files, fields)
    return result
