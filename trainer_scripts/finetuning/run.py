"""The `finetune` command: read, train, keep the best epoch, save and upload."""

from argparse import Namespace
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from modeling_roberta_repro.configuration import longest_sequence
from tokenization.errors import InputError
from tokenization.tokenizer_files import load_tokenizer

from ..checkpoints.card import write_task_card
from ..checkpoints.loading import load_config
from ..checkpoints.loss_curve import CURVE_FILE, draw_task_curve
from ..checkpoints.saving import save_model
from ..checkpoints.upload import add_upload, check_can_upload
from ..checkpoints.usage_examples import loading_example
from ..cli.allocator import keep_freed_memory
from ..pretraining.prepare import quoted
from ..reports import doubts, rounded, show_scores
from ..results import Result, list_fields, say
from ..runs.folder import RunFolder, step_of
from ..runs.options import check_one_device, trainer_fields, training_arguments
from ..runs.processes import Processes
from ..runs.record import RunRecord, read_run_record
from ..runs.trainer import History
from ..tasks.encoding import TextEncoder
from ..tasks.registry import TASKS
from .data import read_data
from .digests import first_tokens_digest, tokens_digest
from .model import check_can_use_lora, restored, with_adapters, with_task_head
from .plan import FinetuningPlan, make_plan, requested_settings
from .trainer import Finetuning, best_entry

Record = RunRecord[FinetuningPlan]


def run(options: Namespace) -> Result | None:
    fields = trainer_fields(options)
    # Built early, since it checks the flags and joins the other processes.
    hardware = training_arguments(**{**fields, "output_dir": str(options.out)})
    check_one_device(hardware, options)
    if options.lora:
        check_can_use_lora()
    processes, folder = Processes(), RunFolder(options.out, "finetune.json")
    with ExitStack() as stack:
        stack.callback(processes.close)
        processes.on_first(lambda: stack.enter_context(folder.claimed()))
        if options.push_to_hub:
            processes.on_first(lambda: check_can_upload(options.push_to_hub, fields))
        record, finetuning = _set_up(options, fields, folder, hardware.device, processes)
        if record.results is None:
            checkpoint = processes.on_first(folder.latest_checkpoint)
            say(f"Resuming from {checkpoint}." if checkpoint else list_fields(_describe(finetuning)))
            processes.on_first(lambda: record.write(folder))
            keep_freed_memory()
            history = finetuning.train(checkpoint, folder)
            if processes.is_first:
                _save_best(options, finetuning, history, record, folder)
        else:
            say(f"{folder.path} is already finished.")
        if not processes.is_first:
            return None
        folder.discard_checkpoints()
        return _closing_result(options, finetuning, record, folder)


def _set_up(
    options: Namespace, fields: dict[str, Any], folder: RunFolder, device: torch.device, processes: Processes
) -> tuple[Record, Finetuning]:
    config = load_config(options.model)
    tokenizer = _tokenizer(options, longest_sequence(config))
    task = TASKS[options.task](TextEncoder(tokenizer, config))
    data = read_data(task, options)
    model, model_digest = with_task_head(options.model, task, options.seed or 0)
    plan = make_plan(options, fields, task, data, config, model_digest, processes.count)
    record = RunRecord(requested_settings(options, fields, plan), plan, tokens_digest(data.rows))

    earlier = processes.on_first(lambda: read_run_record(folder, FinetuningPlan))
    if earlier and earlier.is_resumed_by(record, folder):
        has_begun = not earlier.results and folder.checkpoints()
        if (
            has_begun
            and earlier.data_digest != record.data_digest
            and earlier.data_digest != first_tokens_digest(task, data.trained)
        ):
            raise InputError(
                f"{folder.path} holds a run that began with other tokens for these rows. Restore MODEL's tokenizer, "
                "or give another --out."
            )
        record = replace(earlier, data_digest=record.data_digest)
    if record.plan.lora_rank:
        model = with_adapters(model, record.plan.lora_rank, record.plan.seed)
    return record, Finetuning(record.plan, task, data, model, tokenizer, fields, device, processes)


def _tokenizer(options: Namespace, limit: int) -> PreTrainedTokenizerBase:
    # Every word is tagged with a space before it. Pipelines should give the first word one too.
    tokenizer = load_tokenizer(options.model, **({"add_prefix_space": True} if options.task == "tag" else {}))
    if (options.max_length or 0) > limit:
        raise InputError(f"Inputs of {options.max_length} tokens do not fit {options.model}. Use --max-length {limit}.")
    tokenizer.model_max_length = options.max_length or min(limit, tokenizer.model_max_length)
    return tokenizer


def _describe(finetuning: Finetuning) -> dict[str, Any]:
    plan = finetuning.plan
    return {
        "task": plan.task,
        **{name: finetuning.data.report[name] for name in ("train_examples", "train_truncated")},
        "eval_examples": len(finetuning.data.scored),
        "max_length": plan.max_length,
        "epochs": round(finetuning.steps / finetuning.epoch_steps, 2),
        "steps": finetuning.steps,
        "batch_size": plan.batch_size,
        "learning_rate": plan.arguments["learning_rate"],
        "lora_rank": plan.lora_rank,
        "best_epoch_by": plan.chosen_by,
        "precision": "bf16" if finetuning.fields["bf16"] else "fp16" if finetuning.fields.get("fp16") else "fp32",
        "seed": plan.seed,
    }


def _save_best(options: Namespace, finetuning: Finetuning, history: History, record: Record, folder: RunFolder) -> None:
    plan, report = record.plan, finetuning.data.report
    saved_steps = set(map(step_of, folder.checkpoints()))
    best = best_entry([entry for entry in history if entry["step"] in saved_steps], plan.chosen_by)
    assert best is not None  # The last step is always scored and saved.
    model = restored(finetuning.model, folder.path / f"checkpoint-{best['step']}")
    finetuning.task.finish(model)
    results = {
        "task": plan.task,
        **best["scores"],
        **{name: report[name] for name in ("train_examples", "train_truncated")},
        "best_epoch": round(best["step"] / finetuning.epoch_steps, 2),
        **{name: _describe(finetuning)[name] for name in ("epochs", "seed")},
    }
    recipe, example = _describe(finetuning) | plan.arguments, _example(finetuning, folder)
    with folder.new_model() as staging:
        save_model(model, finetuning.tokenizer, staging, plan.save_as)
        draw_task_curve(history, plan.chosen_by, staging / CURVE_FILE)
        write_task_card(staging, str(folder.path), options.model, example, recipe, report, rounded(best["scores"]))
        record.files = sorted(file.name for file in staging.iterdir())
    record.results, record.steps = results, finetuning.steps
    record.write(folder)


def _example(finetuning: Finetuning, folder: RunFolder) -> str:
    pairs = bool(finetuning.task.remembered.columns["text_pair"])
    return loading_example(str(folder.path), finetuning.plan.save_as, finetuning.plan.task, pairs)


def _closing_result(options: Namespace, finetuning: Finetuning, record: Record, folder: RunFolder) -> Result:
    assert record.results is not None and record.files is not None
    result = Result({**record.results, "out": str(folder.path)})
    command = f"roberta-repro predict {quoted(folder.path)} FILE"
    warnings = "".join(f"warning: {doubt}\n" for doubt in doubts(record.results, finetuning.plan.max_length))
    lead = f"{warnings}\nTo try it as it is" if warnings else "Use it"
    result.advice = f"{lead}:\n\n{command}\n\nOr in Python:\n\n{_example(finetuning, folder)}"
    if options.push_to_hub:
        add_upload(result, options.push_to_hub, folder.path, record.files, finetuning.fields)
    result.text = show_scores(result.fields)
    return result
