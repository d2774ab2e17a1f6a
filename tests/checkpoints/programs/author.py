"""Uploads in every way. The Hub's client reads its endpoint on import, so this needs a fresh process."""

import contextlib
import io
import json
import os
import sys
from pathlib import Path

import datasets
import torch
import transformers

from modeling_roberta_repro import DataCollatorForDynamicMasking
from trainer_scripts.checkpoints.upload import upload
from trainer_scripts.cli import main

datasets.config.USE_PARQUET_EXPORT = False  # It would ask a server other than the endpoint.
corpus, *quick = sys.argv[1:]
outcomes = {}


def cli(name, *arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            main(arguments)
        except SystemExit as exit:
            outcomes[name] = {"code": exit.code, "out": out.getvalue(), "err": err.getvalue()}


def pretrain(name, out, *flags):
    cli(name, "pretrain", corpus, "--out", out, *quick, "--steps", "2", *flags)


token = os.environ.pop("HF_TOKEN")
pretrain("no token", "refused", "--push-to-hub", "me/model")
pretrain("pushed", "model", "--push-to-hub", "me/model", "--hub_token", token, "--hub_private_repo", "false")
os.environ["HF_TOKEN"] = token
pretrain("not mine", "refused", "--push-to-hub", "other/model")
pretrain("public", "refused", "--push-to-hub", "me/model", "--hub_private_repo", "true")
pretrain("public unasked", "refused", "--push-to-hub", "me/model")
pretrain("private", "private", "--push-to-hub", "secret")
pretrain("stays private", "refused", "--push-to-hub", "secret", "--hub_private_repo", "false")
cli("no rows", "finetune", "model", "--task", "tag", "--train=a.csv", "--out=refused", "--push-to-hub=me/unborn")
cli("one split", "prepare", "other/parts@test", "--tokenizer", "model", "--out", "part", "--json")
pretrain("failed", "plain", "--push-to-hub", "me/flaky", "--save-as", "roberta")
Path("plain/notes.txt").write_text("private")
pretrain("retried", "plain", "--push-to-hub", "me/flaky", "--save-as", "roberta")
cli("data set", "prepare", "other/stories", "--tokenizer", "me/model", "--out", "blocks", "--json")
cli("no data set", "prepare", "other/nothing", "--tokenizer", "me/model", "--out", "refused")
tuning = ["finetune", "me/model", "--task", "classify", "--train", "other/reviews", "--epochs", "1", "--json"]
cli("tuned", *tuning, "--eval", "other/reviews", "--out", "classifier", "--push-to-hub", "me/classifier")
cli("evaluated", "evaluate", "me/classifier", "other/reviews@train", "--json")
Path("plain/1_Pooling").mkdir()
Path("plain/1_Pooling/config.json").write_text(json.dumps({"pooling_mode": "cls"}))
listed = [{"type": f"sentence_transformers.{x}", "path": y} for x, y in [("Transformer", ""), ("Pooling", "1_Pooling")]]
Path("plain/modules.json").write_text(json.dumps(listed))
cli("shrunk", "shrink", "plain", "other/reviews", "--steps", "1", "--out", "student", "--push-to-hub", "me/student")
Path("lines.txt").write_text("The old miller")
for file in ("modules.json", "1_Pooling/config.json", "tokenizer_config.json"):
    cli(
        f"busy {file}", "embed", f"busy/{file.partition('.')[0].replace('/', '-')}", "lines.txt", "--out", "refused.npy"
    )
Path("rows").mkdir()
for file in ("config.json", "training_rows.npy"):
    Path("rows", file).write_text("{}")
for name, fields in [("me/open-rows", {"hub_private_repo": False}), ("me/closed-rows", {})]:
    upload(name, Path("rows"), ["config.json", "training_rows.npy"], fields)
cli("no model", "fill-mask", "other/nothing", "<mask>")
Path("outcomes.json").write_text(json.dumps(outcomes))

model = transformers.AutoModelForMaskedLM.from_pretrained("model")
tokenizer = transformers.AutoTokenizer.from_pretrained("model")
model.push_to_hub("me/by-hand")
tokenizer.push_to_hub("me/by-hand")
batch = tokenizer(["The old <mask>.", "A young sailor sang."], padding=True, return_tensors="pt")
expected = {"me/model": model(**batch).logits, "me/by-hand": model(**batch).logits}
arguments = transformers.TrainingArguments("trained", max_steps=2, push_to_hub=True, use_cpu=True)
rows = datasets.load_from_disk("model/_work/data")["train"]
collator = DataCollatorForDynamicMasking(tokenizer)
trainer = transformers.Trainer(model, arguments, collator, rows, processing_class=tokenizer)
trainer.train()
trainer.push_to_hub()
expected["me/trained"] = model.eval()(**batch).logits
for name, logits in expected.items():
    torch.testing.assert_close(transformers.AutoModelForMaskedLM.from_pretrained(name)(**batch).logits, logits)
torch.save((dict(batch), expected), "expected.pt")
exec(Path("model/README.md").read_text().split("```")[1].removeprefix("python"))
