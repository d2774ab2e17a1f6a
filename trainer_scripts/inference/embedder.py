"""A vector for each text."""

import copy
import logging
from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import numpy as np

from tokenization.errors import InputError

from ..arrays import Floats
from ..checkpoints.sentence_modules import SentenceModules, normalized
from ..declarations import takes
from ..files.columns import Columns, listed
from ..settings import EmbedderSettings, EmbedSettings
from ..tasks.shared.encoding import TextEncoder
from ..tasks.shared.reader import SingleTexts, WholeTexts
from ..tasks.shared.task import Encoded
from .answers import Answers
from .engine import Engine, by_example, run_batches
from .loaded import LoadedModel

log = logging.getLogger(__name__)

USUAL_PROMPTS = ("query", "document")  # To sentence-transformers, every model has these, and they may be empty.


class Embedder(LoadedModel):
    """Embeds texts with any model's encoder. A sentence-transformers model gives that library's vectors."""

    head = "Model"

    @takes(EmbedderSettings)
    def __init__(self, settings: EmbedderSettings) -> None:
        super().__init__(settings)
        model, self.normalize = self.description, settings.normalize
        self.windows = settings.windows or bool(model.stored_task.get("windows"))
        self.modules, self.prompts = _plain_pooling(settings.pooling) or model.modules, model.reading.text.prompts
        self.encoder = self.with_prompt(TextEncoder.of(model), settings.prompt_name)
        self._has_chosen_prompt = bool(settings.prompt_name)

    @classmethod
    @takes(EmbedderSettings)
    def from_pretrained(cls, settings: EmbedderSettings) -> Self:
        """Load a model's encoder. The other settings, such as `pooling`, hold for every call of `embed`."""
        return cls(settings).load()

    @takes(EmbedSettings)
    def embed(self, settings: EmbedSettings) -> Floats:
        """Return a float32 array with a vector for each row, in order. A row without text gets zeros."""
        chunks = [vectors for _, vectors in self.stream(settings)]
        return np.concatenate(chunks) if chunks else self.vectors([], settings.pooling)

    def stream(self, settings: EmbedSettings) -> Answers[Floats]:
        """`embed`, a chunk of rows at a time."""
        windows, encoder = settings.windows or self.windows, self.with_prompt(self.encoder, settings.prompt_name)
        if not settings.prompt_name:
            self.warn_of_unused_prompts()

        def answer(inputs: list[Any]) -> tuple[Floats, list[bool]]:
            encoded = self.encode_all(inputs, windows, encoder)
            vectors = self.vectors(encoded, settings.pooling, settings.normalize, encoder)
            return vectors, [item.truncated for item in encoded]

        reader = (WholeTexts if windows else SingleTexts)(self.encoder)
        rows = reader.input_rows(settings.rows, Columns.of(settings), settings.encoding)
        return Answers(rows, answer, self.encoder, windows_would_help=True)

    def with_prompt(self, encoder: TextEncoder, name: str | None) -> TextEncoder:
        """A copy of the encoder that puts the prompt of this name before each text. With no name, itself."""
        if name is None:
            return encoder
        if name not in (prompts := dict.fromkeys(USUAL_PROMPTS, "") | self.prompts):
            remedy = f"Choose from: {listed(self.prompts)}." if self.prompts else "Put it before each text yourself."
            raise InputError(f"The model declares no prompt called {name[:60]!r}. {remedy}")
        prompted = copy.copy(encoder)
        prompted.prompt = prompts[name]
        return prompted

    def warn_of_unused_prompts(self) -> None:
        """Say once that the model has prompts, if none is its default and none was chosen."""
        names = [name for name, prompt in self.prompts.items() if prompt]
        if names and not self.encoder.prompt and not self._has_chosen_prompt:
            log.warning(f"{self.name} has the prompts {listed(names)}, and none is used. Choose with `prompt_name`.")
        self._has_chosen_prompt = True

    def encode(self, inputs: list[str] | None) -> Encoded:
        return self.encode_all([inputs], self.windows, self.encoder)[0]

    def encode_all(self, rows: Sequence[list[str] | None], windows: bool, encoder: TextEncoder) -> list[Encoded]:
        """Each row's token ids. One without text has no sequence."""
        encoder = encoder if windows else encoder.knowing(encoder.prompt + row[0] for row in rows if row)
        return [Encoded(*encoder.sequences(row[0], whole=windows)) if row else Encoded([]) for row in rows]

    def vectors(
        self,
        encoded: Sequence[Encoded],
        pooling: str | None = None,
        normalize: bool | None = None,
        encoder: TextEncoder | None = None,
    ) -> Floats:
        """[rows, dimensions] for rows that are encoded, by `encoder` if it is not the model's usual one."""
        modules = _plain_pooling(pooling) or self.modules
        filled = [number for number, item in enumerate(encoded) if item.sequences]
        items = [encoded[number] for number in filled] or [self.encode([""])]  # The dimensions are needed in any case.
        outputs = by_example(items, partial(sequence_vectors, self.engine, encoder or self.encoder, modules))
        found = np.stack([over_windows(item, parts, modules) for item, parts in zip(items, outputs, strict=True)])
        vectors = np.zeros((len(encoded), found.shape[1]), np.float32)
        vectors[filled] = found[: len(filled)]
        return normalized(vectors) if (self.normalize if normalize is None else normalize) else vectors


def sequence_vectors(
    engine: Engine, encoder: TextEncoder, modules: SentenceModules, sequences: list[list[int]]
) -> list[Floats]:
    """A vector for each sequence: its states, pooled and then projected."""
    skipped = 0 if modules.pools_prompt else encoder.prompt_length()
    positions = [[min(skipped, len(ids) - 1)] for ids in sequences] if modules.poolings == ["cls"] else None
    pooled = {}
    for number, states in run_batches(engine, encoder, sequences, "states", positions):
        pooled[number] = modules.pool_one(states, min(skipped, len(states) - 1))
    return list(modules.project(np.concatenate([pooled[number] for number in range(len(sequences))])))


def over_windows(item: Encoded, vectors: list[Floats], modules: SentenceModules) -> Floats:
    """A text's vector: the mean of its windows' vectors, weighted by their tokens."""
    if len(vectors) == 1:
        return vectors[0]
    mean: Floats = np.average(vectors, axis=0, weights=list(map(len, item.sequences))).astype(np.float32)
    return normalized(mean) if modules.steps[-1:] == [normalized] else mean


def _plain_pooling(name: str | None) -> SentenceModules | None:
    return SentenceModules(["cls" if name == "first" else "mean"]) if name else None
