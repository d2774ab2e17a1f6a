"""Time training steps and inference against stock Transformers, in turns, in one run.

    python benchmarks/against_stock.py --sentences FILE

Both sides get the same weights, inputs, threads, precision and optimizer.
"""

import argparse
import json
import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import sentencex
import torch
from transformers import AutoTokenizer, RobertaConfig, RobertaForMaskedLM, RobertaModel

from modeling_roberta_repro import (
    DataCollatorForDynamicMasking,
    RobertaReproConfig,
    RobertaReproForMaskedLM,
    RobertaReproModel,
)
from modeling_roberta_repro.capabilities import cpu_has_bf16
from modeling_roberta_repro.configuration import SIZES

OFFICIAL = "FacebookAI/roberta-base"
Contenders = dict[str, Callable[[], object]]


def training(size: str, sequences: int, length: int, text: str, bf16: bool) -> Contenders:
    """A whole optimizer step with dropout on, on full blocks of real text: there is no padding to skip."""
    tokenizer = AutoTokenizer.from_pretrained(OFFICIAL)
    ids = tokenizer.backend_tokenizer.encode(text[:200_000], add_special_tokens=False).ids
    blocks = [[0, *ids[row * length :][: length - 2], 2] for row in range(sequences)]
    batch = DataCollatorForDynamicMasking(tokenizer)(blocks)
    config = RobertaReproConfig(**SIZES[size])
    ours = RobertaReproForMaskedLM(config)
    stock = RobertaForMaskedLM(RobertaConfig(**{k: v for k, v in config.to_dict().items() if k != "model_type"}))
    stock.load_state_dict(ours.state_dict())
    with torch.no_grad():
        torch.testing.assert_close(ours.eval()(**batch).loss, stock.eval()(**batch).loss)

    def step(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return {
        name: partial(step, model.train(), torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True))
        for name, model in {"stock": stock, "ours": ours}.items()
    }


def inference(text: str, seed: int) -> Contenders:
    """roberta-base in fp32 on 32 sentences drawn at random, padded to the longest."""
    sentences = random.Random(seed).sample(sentencex.segment("en", " ".join(text.split())), 32)
    tokenizer = AutoTokenizer.from_pretrained(OFFICIAL)
    batch = tokenizer([s.strip() for s in sentences], padding=True, truncation=True, return_tensors="pt")
    real = batch["attention_mask"].bool()
    print(f"mixed lengths, seed {seed}: {real.shape[1]} wide, {real.float().mean():.0%} real tokens")
    stock, ours = (
        torch.inference_mode()(model.from_pretrained(OFFICIAL, add_pooling_layer=False))
        for model in (RobertaModel, RobertaReproModel)
    )
    # Stock's masked kernel rounds more than its unmasked one, so the reference is each sentence alone.
    alone = torch.cat([stock(ids[kept][None])[0][0] for ids, kept in zip(batch["input_ids"], real, strict=True)])
    torch.testing.assert_close(ours(**batch)[0][real], alone, atol=1e-4, rtol=0)
    return {"stock": partial(stock, **batch), "ours": partial(ours, **batch)}


def race(work: str, contenders: Contenders, rounds: int) -> None:
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(1 + rounds):
        for name, run in contenders.items():
            started = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - started)
    timed = {name: times[1:] for name, times in seconds.items()}  # The first round warms up.
    medians = {name: statistics.median(times) for name, times in timed.items()}
    spread = {name: f"{medians[name]:.2f} s ({min(times):.2f} to {max(times):.2f})" for name, times in timed.items()}
    print(json.dumps({"work": work, **spread, "speed-up": round(medians["stock"] / medians["ours"], 2)}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sentences", type=Path, required=True, help="a UTF-8 file of English prose")
    parser.add_argument("--only", nargs="+", choices=["base", "small", "mixed"], default=["base", "small", "mixed"])
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="bf16" if cpu_has_bf16() else "fp32")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    text = options.sentences.read_text(encoding="utf-8-sig")
    torch.manual_seed(0)
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}")
    for size, sequences, length in [("base", 4, 512), ("small", 32, 128)]:
        if size in options.only:
            contenders = training(size, sequences, length, text, options.precision == "bf16")
            race(f"{size} step, {sequences} x {length}, {options.precision}", contenders, options.rounds)
    if "mixed" in options.only:
        # The gain follows the share of padding, which differs from batch to batch.
        for seed in range(3):
            race(f"inference, 32 sentences, fp32, seed {seed}", inference(text, seed), options.rounds)


if __name__ == "__main__":
    main()
