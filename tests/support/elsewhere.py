"""Tiny random models, saved by the libraries that other people use."""

import json
import string

import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

from support.text import DEEDS, PEOPLE, PLACES

SIZES = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 48, "max_position_embeddings": 64}


def bert(folder, head="Model", layers=4, lower_case=True, **fields):
    """Its vocabulary has no capitals, so it cannot read one unless something puts the text in lower case."""
    words = " ".join([*PEOPLE, *DEEDS, *PLACES, "moves makes stays query"]).lower().split()
    letters = string.ascii_lowercase + string.digits
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.punctuation, *letters, *words]
    vocabulary = {piece: n for n, piece in enumerate(dict.fromkeys([*pieces, *(f"##{x}" for x in letters)]))}
    transformers.BertTokenizer(vocabulary, do_lower_case=lower_case, model_max_length=64).save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=len(vocabulary), num_hidden_layers=layers, initializer_range=0.1, **SIZES, **fields
    )
    getattr(transformers, f"Bert{head}")(config).save_pretrained(folder)
    return folder


def embedder(folder, pooling="mean", lower_case=True, settings=None, **options):
    """`settings` go into the encoder's file of settings, and `options` to `SentenceTransformer`."""
    encoder = Transformer(str(bert(folder, lower_case=lower_case)))
    SentenceTransformer(modules=[encoder, Pooling(32, pooling)], **options).save(str(folder), create_model_card=False)
    edit(folder / "sentence_bert_config.json", **settings or {})
    return folder


def cross_encoder(folder, labels, **options):
    bert(folder, "ForSequenceClassification", id2label=dict(enumerate(labels)))
    CrossEncoder(str(folder), **options).save(str(folder), create_model_card=False)
    return folder


def edit(file, without=(), **fields):
    kept = {key: value for key, value in json.loads(file.read_text()).items() if key not in without}
    file.write_text(json.dumps(kept | fields))
