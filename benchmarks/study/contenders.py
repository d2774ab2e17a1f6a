"""The runs that get equal time. Each is given a process of its own, and returns what can be stored as JSON."""

import io
import json
import shutil
import time
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

from transformers import RobertaConfig, RobertaForMaskedLM, logging, set_seed

from modeling_roberta_repro.configuration import SIZES
from modeling_roberta_repro.masking import Masker
from tokenization.errors import InputError
from tokenization.tokenizer_files import save_tokenizer
from trainer_scripts import cli
from trainer_scripts.cli.process import keep_freed_memory
from trainer_scripts.corpus.prepared import Prepared, load_prepared
from trainer_scripts.pretraining.data import HeldOut, MaskedBlocks, RowPadder
from trainer_scripts.pretraining.recipes import FAST_SMALL, PAPER_MASK_SHARE
from trainer_scripts.runs.batches import TrainingSteps
from trainer_scripts.runs.clock import Clock
from trainer_scripts.runs.processes import Processes

from .training import Scorer, train

Outcome = dict[str, float]
SCHEDULE_STEPS = 1_000_000  # The clock spreads them over the steps that there is time for.


def ours(blocks: Path, out: Path, minutes: float) -> Outcome:
    """The `pretrain` command as it comes. Its seconds include setting up, held-out scoring and saving."""
    started = time.perf_counter()
    result = _command("pretrain", blocks, "--out", out, "--minutes", minutes, "--size", "small")
    tokens = result["tokens_per_second"] * 60 * minutes
    return {"seconds": time.perf_counter() - started, "tokens": tokens, "masked_loss": result["masked_loss"]}


def stock(blocks: Path, out: Path, minutes: float, batch_size: int, rate: float) -> Outcome:
    """It gets our masker, allocator and optimizer, and no dropout: each is the faster choice."""
    keep_freed_memory()
    data = load_prepared(blocks)
    model = _stock_model(data, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    items = MaskedBlocks(data.blocks["train"], Masker(data.tokenizer, PAPER_MASK_SHARE), seed=0)
    clock = Clock(60 * minutes, SCHEDULE_STEPS, SCHEDULE_STEPS, 0, None, Processes())
    scorer = Scorer(model, HeldOut(data), batch_size * _block_tokens(data), lambda step: step >= clock.last_step)
    rows = TrainingSteps(items, batch_size, batch_size, SCHEDULE_STEPS, 0)
    fields = {"max_steps": SCHEDULE_STEPS, "per_device_train_batch_size": batch_size, "learning_rate": rate}
    tokens, seconds, loss = train(model, rows, RowPadder(data.tokenizer), FAST_SMALL, scorer, clock, **fields)[-1]
    _save(model, data, out)
    return {"seconds": seconds, "tokens": tokens, "masked_loss": loss}


def untrained(blocks: Path, out: Path) -> Outcome:
    data = load_prepared(blocks)
    model = _stock_model(data)
    _save(model, data, out)
    return {"seconds": 0, "tokens": 0, "masked_loss": HeldOut(data).masked_loss(model, 32, Processes())}


def finetuned(model: Path, out: Path, flags: list[object], metric: str, seed: int) -> float:
    score = _command("finetune", model, *flags, "--seed", seed, "--out", out)[metric]
    shutil.rmtree(out)
    return float(score)


def grammar(model: Path, pairs: Path) -> float:
    return float(_command("evaluate", model, pairs)["accuracy"])


def _stock_model(data: Prepared, **fields: float) -> RobertaForMaskedLM:
    set_seed(0)
    shape = {**SIZES["small"], "vocab_size": len(data.tokenizer), "max_position_embeddings": 514}
    return RobertaForMaskedLM(RobertaConfig(**shape, **fields, type_vocab_size=1, layer_norm_eps=1e-5))


def _save(model: RobertaForMaskedLM, data: Prepared, out: Path) -> None:
    """Ready for fine-tuning, as `pretrain` leaves a model."""
    model.config.hidden_dropout_prob = model.config.attention_probs_dropout_prob = 0.1
    data.tokenizer.model_max_length = data.report["max_length"]
    model.save_pretrained(out)
    save_tokenizer(data.tokenizer, out)


def _block_tokens(data: Prepared) -> float:
    return int(data.token_counts.sum()) / len(data.blocks["train"])


def _command(*arguments: object) -> dict[str, Any]:
    logging.set_verbosity_error()  # As the command does for itself, when it is the first to import Transformers.
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as messages:
        try:
            cli.main([*map(str, arguments), "--json"])
        except SystemExit as ending:
            if ending.code:
                raise InputError(messages.getvalue().splitlines()[-1].removeprefix("error: ")) from None
    return dict(json.loads(out.getvalue()))
