"""Loads checkpoints through their own code. The first stranger tunes one and passes it on to the next."""

import sys

import torch
import transformers

turn, *heads = sys.argv[1:]
batch, expected = torch.load("expected.pt")


def load_with_every_head(name):
    models = {}
    for head in heads:
        auto_class = getattr(transformers, "AutoModel" + head.removeprefix("Model"))
        model = models[head] = auto_class.from_pretrained(name, trust_remote_code=True)
        assert type(model).__name__ == "RobertaRepro" + head
        assert type(model).__module__.startswith("transformers_modules")
        model(**{k: x[None] if head == "ForMultipleChoice" else x for k, x in batch.items()})
    return models


if turn == "first":
    for name, logits in {**expected, "model": expected["me/model"]}.items():
        models = load_with_every_head(name)
        torch.testing.assert_close(models["ForMaskedLM"](**batch).logits, logits)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=True)
        assert tokenizer.encode("e\u0301") == tokenizer.encode("\xe9") and len(tokenizer) == 360

    model = models["ForSequenceClassification"].train()
    model(**batch, labels=torch.tensor([0, 1])).loss.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    model.save_pretrained("tuned")
    model.push_to_hub("me/tuned")
    torch.save(model.eval()(**batch).logits, "tuned.pt")
else:
    for name in ["tuned", "me/tuned"]:
        logits = load_with_every_head(name)["ForSequenceClassification"](**batch).logits
        torch.testing.assert_close(logits, torch.load("tuned.pt"))
