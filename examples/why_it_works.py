"""The two demonstrations of docs/study.md. It downloads gpt2 and roberta-base."""

import torch
from transformers import AutoModel, AutoTokenizer, PreTrainedModel, set_seed

from modeling_roberta_repro import DataCollatorForDynamicMasking, RobertaReproModel

ROBERTA, GPT2 = "FacebookAI/roberta-base", "openai-community/gpt2"
TEXTS = ["I walked to the bank of the river.", "I walked to the bank that holds my savings."]
SENTENCE = "The old ferry crosses the river twice a day, and in winter it waits at the bank for the fog to lift."


@torch.inference_mode()
def distance_between_banks(name: str, model: PreTrainedModel) -> float:
    """How far apart the two vectors for "bank" are, as a share of their length."""
    tokenizer, vectors = AutoTokenizer.from_pretrained(name), []
    for text in TEXTS:
        inputs = tokenizer(text, return_tensors="pt")
        vectors.append(model(**inputs).last_hidden_state[0, inputs.char_to_token(text.index("bank"))])
    return float((vectors[0] - vectors[1]).norm() / vectors[0].norm())


def masked_in_each_epoch(epochs: int) -> list[str]:
    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(ROBERTA)
    collator, lines = DataCollatorForDynamicMasking(tokenizer), []
    for _ in range(epochs):
        batch = collator([tokenizer(SENTENCE)])
        pairs = zip(batch["input_ids"][0, 1:-1].tolist(), batch["labels"][0, 1:-1].tolist(), strict=True)
        pieces = [tokenizer.decode([i]) if label < 0 else f" [{tokenizer.decode([i]).strip()}]" for i, label in pairs]
        lines.append("".join(pieces).strip())
    return lines


if __name__ == "__main__":
    gpt2, roberta = AutoModel.from_pretrained(GPT2), RobertaReproModel.from_pretrained(ROBERTA, add_pooling_layer=False)
    print(f"GPT-2:   the two vectors for 'bank' differ by {distance_between_banks(GPT2, gpt2):.0%}")
    print(f"RoBERTa: the two vectors for 'bank' differ by {distance_between_banks(ROBERTA, roberta):.0%}")
    for epoch, line in enumerate(masked_in_each_epoch(3), start=1):
        print(f"epoch {epoch}: {line}")
