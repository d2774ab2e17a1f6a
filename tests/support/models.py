"""Small random models, ours and stock, and inputs for every head."""

import torch
import transformers

import modeling_roberta_repro as ours

HEADS = [
    "Model",
    "ForMaskedLM",
    "ForSequenceClassification",
    "ForTokenClassification",
    "ForQuestionAnswering",
    "ForMultipleChoice",
]
SMALL = {
    "vocab_size": 600,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 48,
    "max_position_embeddings": 66,
    "type_vocab_size": 1,
    "layer_norm_eps": 1e-5,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
    "initializer_range": 0.2,  # Large enough for attention to be far from uniform.
}


def our_model(head, **fields):
    model = getattr(ours, f"RobertaRepro{head}")(ours.RobertaReproConfig(**{**SMALL, **fields}))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                parameter.normal_(std=0.1)  # Zeros would hide a forgotten bias.
    return model.eval()


def twins(head, **fields):
    model = our_model(head, **fields)
    stock = getattr(transformers, f"Roberta{head}")(transformers.RobertaConfig(**{**SMALL, **fields}))
    stock.load_state_dict(model.state_dict())
    return model, stock.eval()


def auto_class(head):
    return getattr(transformers, "AutoModel" + head.removeprefix("Model"))


def padded_batch(lengths=(9, 2, 5, 5), side="right"):
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    mask = mask.flip(1) if side == "left" else mask
    return {"input_ids": torch.randint(4, 300, mask.shape).masked_fill(mask == 0, 1), "attention_mask": mask}


def inputs_for(head, lengths=(9, 2, 5, 5)):
    batch = padded_batch(lengths)
    return {name: x.view(-1, 2, x.shape[1]) for name, x in batch.items()} if head == "ForMultipleChoice" else batch


def labels_for(head, batch):
    ids, real = batch["input_ids"], batch["attention_mask"].bool()
    if head == "ForMaskedLM":
        return {"labels": torch.randint_like(ids, 600).masked_fill(~real | (torch.rand(ids.shape) < 0.5), -100)}
    if head == "ForTokenClassification":
        return {"labels": torch.randint_like(ids, 2).masked_fill(~real, -100)}
    if head == "ForQuestionAnswering":
        return {"start_positions": real.sum(1) // 2, "end_positions": real.sum(1) - 1}
    return {} if head == "Model" else {"labels": torch.arange(len(ids)) % 2}


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: torch.zeros_like(p) if p.grad is None else p.grad.clone() for name, p in model.named_parameters()}
