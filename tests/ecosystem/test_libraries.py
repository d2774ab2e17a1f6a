import datasets
import peft
import pytest
import torch
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from support.models import our_model, padded_batch
from support.text import prose
from torch.testing import assert_close
from transformers import AutoModelForSequenceClassification, Trainer, TrainingArguments


@pytest.mark.parametrize("targets", [["query", "value"], "all-linear"])
def test_lora_trains_saves_with_its_head_reloads_and_merges(tmp_path, targets):
    our_model("ForMaskedLM").save_pretrained(tmp_path / "base")
    base = AutoModelForSequenceClassification.from_pretrained(tmp_path / "base")
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", target_modules=targets))
    batch = padded_batch((60, 50, 64, 64) * 3)  # Enough tokens for the joined projection.
    rows = [{**{name: x[row] for name, x in batch.items()}, "labels": row % 2} for row in range(12)]
    arguments = TrainingArguments(tmp_path, 12, max_steps=15, learning_rate=1e-2, save_strategy="no", use_cpu=True)
    Trainer(model, arguments, train_dataset=rows).train()
    logits = model.eval()(**batch).logits
    assert logits.argmax(1).tolist() == [0, 1] * 6
    assert all(p.any() for name, p in model.named_parameters() if "lora_B" in name)

    model.save_pretrained(tmp_path / "adapter")
    fresh = AutoModelForSequenceClassification.from_pretrained(tmp_path / "base")
    reloaded = peft.PeftModel.from_pretrained(fresh, tmp_path / "adapter")
    assert_close(reloaded(**batch).logits, logits)
    reloaded.merge_and_unload().save_pretrained(tmp_path / "merged")
    merged = AutoModelForSequenceClassification.from_pretrained(tmp_path / "merged")
    assert_close(merged(**batch).logits, logits, atol=1e-4, rtol=1e-4)


def test_sentence_transformers_wraps_encodes_trains_and_reloads(cli, pretrained, tmp_path):
    texts = [text[:60] for text in prose(0, 16)]
    assert cli("export", pretrained[0], "--to", "roberta", "--out", tmp_path / "plain").code == 0
    model = SentenceTransformer(str(pretrained[0]), device="cpu")
    assert type(model[0].auto_model).__name__ == "RobertaReproModel"
    before = model.encode(texts)
    assert_close(before, SentenceTransformer(str(tmp_path / "plain"), device="cpu").encode(texts), atol=1e-5, rtol=1e-4)

    SentenceTransformerTrainer(
        model,
        SentenceTransformerTrainingArguments(
            tmp_path, max_steps=3, learning_rate=1e-3, save_strategy="no", use_cpu=True
        ),
        datasets.Dataset.from_dict({"anchor": texts, "positive": [text[:30] for text in texts]}),
        loss=MultipleNegativesRankingLoss(model),
    ).train()
    after = model.encode(texts)
    assert not torch.allclose(torch.tensor(after), torch.tensor(before), atol=1e-3)
    model.save(str(tmp_path / "tuned"), create_model_card=False)
    assert_close(SentenceTransformer(str(tmp_path / "tuned"), device="cpu").encode(texts), after)
