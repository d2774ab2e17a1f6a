"""What sentence-transformers keeps beside an encoder: how its states become one vector, or its logit a score.

The arithmetic takes an array library `xp`: NumPy for inference, or torch where `shrink` needs gradients.
Shapes: S = texts, L = their length, D = hidden size.
"""

import math
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from roberta_kernels.model import as_fp32
from tokenization.errors import InputError
from tokenization.model_files import find_file, read_json

from ..arrays import Floats, sigmoid
from .config import Config
from .weights import PICKLED, SAFETENSORS, read_weights

Array = Any  # Of NumPy or of torch.
Step = Callable[[Array, Any], Array]  # It takes vectors [S, D] and their library.

MODULES, OWN_SETTINGS = "modules.json", "config_sentence_transformers.json"
ENCODER_SETTINGS = [f"sentence_{kind}_config.json" for kind in ("bert", "roberta", "camembert", "xlm-roberta")]
# Where a cross-encoder's config may name its activation, in newer and in older releases.
ACTIVATION_FIELDS = ("sentence_transformers", "sbert_ce_default_activation_function")
WEIGHTS = (SAFETENSORS, PICKLED)
# From states [S, L, D], which are zero where the mask [S, L, 1] is. Older checkpoints join them in this order.
POOLINGS: dict[str, Callable[[Array, Array, Any], Array]] = {
    "cls": lambda states, mask, xp: states[:, 0],
    "max": lambda states, mask, xp: xp.amax(xp.where(mask == 0, -math.inf, states), 1),
    "mean": lambda states, mask, xp: states.sum(1) / mask.sum(1),
    "mean_sqrt_len_tokens": lambda states, mask, xp: states.sum(1) / xp.sqrt(mask.sum(1)),
    "weightedmean": lambda states, mask, xp: (states * mask.cumsum(1)).sum(1) / (mask * mask.cumsum(1)).sum(1),
    "lasttoken": lambda states, mask, xp: states[range(len(states)), (mask != 0).sum((1, 2)) - 1],
}
ACTIVATIONS: dict[str, Step] = {
    "Identity": lambda x, xp: x,
    "Tanh": lambda x, xp: xp.tanh(x),
    "Sigmoid": lambda x, xp: sigmoid(x) if xp is np else x.sigmoid(),
    "ReLU": lambda x, xp: x.clip(min=0),
    "GELU": lambda x, xp: x * (1 + (np.vectorize(math.erf, "f") if xp is np else xp.erf)(x / math.sqrt(2))) / 2,
    "SiLU": lambda x, xp: x * ACTIVATIONS["Sigmoid"](x, xp),
}
# From a vector [D] and others [S, D], to a number for each of those.
SIMILARITIES: dict[str, Callable[[Floats, Floats], Floats]] = {
    "cosine": lambda one, others: (normalized(one) * normalized(others)).sum(1),
    "dot": lambda one, others: (one * others).sum(1),
    "euclidean": lambda one, others: -np.linalg.vector_norm(one - others, axis=1),
    "manhattan": lambda one, others: -np.abs(one - others).sum(1),
}


@dataclass(frozen=True)
class TextSettings:
    """What sentence-transformers does to a text before its tokenizer has it. The defaults do nothing."""

    max_length: int | None = None
    lower_case: bool = False
    prompt: str = ""  # The default one.
    prompts: dict[str, str] = field(default_factory=dict)  # All that the model declares, by name.


@dataclass(frozen=True)
class SentenceModules:
    """The modules after the encoder. The defaults are for a model that has none."""

    poolings: list[str] = field(default_factory=lambda: ["mean"])
    steps: list[Step] = field(default_factory=list)
    text: TextSettings = TextSettings()
    dimensions: int | None = None
    pools_prompt: bool = True  # Whether a prompt's own tokens count in the pooling.
    similarity: str = "cosine"

    def pool(self, states: Array, mask: Array, xp: Any = np) -> Array:
        """States [S, L, D], and a mask [S, L] of ones and zeros, to a vector for each text."""
        return xp.concat([POOLINGS[name](states, mask[:, :, None], xp) for name in self.poolings], axis=1)

    def pool_one(self, states: Floats, skipped: int) -> Floats:
        """One text's states [L, D] to its vector [1, ...], without its first `skipped` tokens."""
        kept = states[None, skipped:]
        vector: Floats = self.pool(kept, np.ones(kept.shape[:2], np.float32))
        return vector

    def project(self, vectors: Array, xp: Any = np) -> Array:
        """Pooled vectors through the modules that follow."""
        for step in self.steps:
            vectors = step(vectors, xp)
        return vectors[:, : self.dimensions]


def normalized(vectors: Array, xp: Any = np) -> Array:
    """Each of length 1, except that zeros stay zeros."""
    return vectors / xp.linalg.vector_norm(vectors, axis=-1, keepdims=True).clip(min=1e-12)


def has_modules(name: str) -> bool:
    return bool(_listed(name))


def load_modules(name: str) -> SentenceModules:
    if not (listed := _listed(name)):
        return SentenceModules()
    kinds = [_kind(module) for module in listed]
    pooled = kinds[:2] == ["Transformer", "Pooling"] and not listed[0]["path"]
    if not pooled or not set(kinds[2:]) <= {"Normalize", "Dense", "LayerNorm", "Dropout"}:
        raise _cannot_run(name, f"the modules {', '.join(kinds)}")
    own, pooling = read_json(name, OWN_SETTINGS), _module_settings(name, listed[1])
    modes, text = saved_poolings(name), text_settings(name)
    weighs_by_place = "weightedmean" in modes and text.prompts and not pooling.get("include_prompt", True)
    if not set(modes) <= set(POOLINGS) or weighs_by_place:
        raise _cannot_run(name, f"a Pooling module with {pooling}")
    steps = [_step(name, module) for module in listed[2:] if _kind(module) != "Dropout"]
    similarity = own["similarity_fn_name"] if own.get("similarity_fn_name") in SIMILARITIES else "cosine"
    return SentenceModules(modes, steps, text, own.get("truncate_dim"), pooling.get("include_prompt", True), similarity)


def saved_poolings(name: str) -> list[str]:
    """How a sentence embedder pools its states. The list is empty for any other model."""
    if not (module := next((module for module in _listed(name) if _kind(module) == "Pooling"), None)):
        return []
    pooling = _module_settings(name, module)
    marked = {key.removeprefix("pooling_mode_") for key, value in pooling.items() if value is True}
    modes = [mode for mode in POOLINGS if marked & {mode, f"{mode}_token", f"{mode}_tokens"}] or ["mean"]
    return [named] if isinstance(named := pooling.get("pooling_mode", modes), str) else list(named)


def text_settings(name: str) -> TextSettings:
    if not has_modules(name):
        return TextSettings()
    own = read_json(name, OWN_SETTINGS)
    encoder: dict[str, Any] = next(filter(None, (read_json(name, file) for file in ENCODER_SETTINGS)), {})
    saved = encoder.get("processing_kwargs") or {}
    for_tokenizer = {**saved.get("text", {}), **saved.get("common", {})}
    max_length = for_tokenizer.pop("max_length", None) or encoder.get("max_seq_length")
    is_cut_as_usual = for_tokenizer.pop("truncation", True) in (True, "longest_first")
    if not is_cut_as_usual or for_tokenizer.keys() - {"padding", "pad_to_multiple_of", "return_tensors"}:
        raise _cannot_run(name, f"the processing_kwargs {saved}")
    prompts = {key: prompt or "" for key, prompt in (own.get("prompts") or {}).items()}
    default = prompts.get(own.get("default_prompt_name"), "")
    return TextSettings(max_length, bool(encoder.get("do_lower_case")), default, prompts)


def is_cross_encoder(name: str, config: Config) -> bool:
    """Whether `CrossEncoder` saved this model with one logit, which then takes pairs alone."""
    return bool(read_json(name, OWN_SETTINGS)) or any(getattr(config, field, None) for field in ACTIVATION_FIELDS)


def score_activation(name: str, config: Config) -> Callable[[Floats], Floats]:
    """What turns a model's one logit into `CrossEncoder`'s score. That is a sigmoid unless the model names another."""
    newer, older = (getattr(config, field, None) for field in ACTIVATION_FIELDS)
    path = read_json(name, OWN_SETTINGS).get("activation_fn") or (newer or {}).get("activation_fn") or older
    activation = _activation(name, path or "torch.nn.Sigmoid")
    return lambda logits: activation(logits, np)


def copy_modules(name: str, folder: Path) -> None:
    """Copy the modules' files into the folder of an exported or shrunk model."""
    files = [MODULES, OWN_SETTINGS, *ENCODER_SETTINGS]
    for module in _listed(name):
        if not (path := module["path"]):
            continue
        _module_settings(name, module)  # A copy without them would not load.
        (folder / path).mkdir(parents=True, exist_ok=True)
        inside = [file.name for file in Path(name, path).glob("*") if file.is_file()] or ["config.json", *WEIGHTS]
        files += [f"{path}/{file}" for file in inside]
    for file in files:
        if found := find_file(name, file):
            shutil.copyfile(found, folder / file)


def _step(name: str, module: dict[str, str]) -> Step:
    """One of the modules that follow the pooling."""
    kind, settings = _kind(module), _module_settings(name, module)
    if {settings.get(f"module_{side}_name") for side in ("input", "output")} - {None, "sentence_embedding"}:
        raise _cannot_run(name, f"a {kind} module with {settings}")
    if kind == "Normalize":
        return normalized
    if not (file := next(filter(None, (find_file(name, f"{module['path']}/{file}") for file in WEIGHTS)), None)):
        raise InputError(f"{name} lacks the weights of its module {module['path']}. Copy or download it again.")
    weights = {key: as_fp32(weight).copy() for key, weight in read_weights(name, [file]).arrays.items()}

    def layer_norm(vectors: Array, xp: Any) -> Array:
        centred = vectors - vectors.mean(1)[:, None]
        scaled = centred / xp.sqrt((centred**2).mean(1)[:, None] + 1e-5)
        return scaled * xp.asarray(weights["norm.weight"]) + xp.asarray(weights["norm.bias"])

    def dense(vectors: Array, xp: Any) -> Array:
        def linear(part: str) -> Array:
            return vectors @ xp.asarray(weights[f"{part}.weight"]).T + xp.asarray(weights.get(f"{part}.bias", 0))

        output = activation(linear("linear"), xp)
        if not settings.get("use_residual"):
            return output
        return output + (linear("residual") if "residual.weight" in weights else vectors)

    activation = _activation(name, settings.get("activation_function", "torch.nn.Tanh"))
    return layer_norm if kind == "LayerNorm" else dense


def _activation(name: str, path: str) -> Step:
    kind = path.rpartition(".")[2]
    if not path.startswith("torch.nn.") or kind not in ACTIVATIONS:
        raise _cannot_run(name, f"the activation {path}")
    return ACTIVATIONS[kind]


def _kind(module: dict[str, str]) -> str:
    return module["type"].rpartition(".")[2] if module["type"].startswith("sentence_transformers.") else module["type"]


def _listed(name: str) -> list[dict[str, str]]:
    listed: list[dict[str, str]] = read_json(name, MODULES, list)
    for module in listed:
        path = module.get("path") if isinstance(module, dict) and isinstance(module.get("type"), str) else None
        if not isinstance(path, str) or Path(path).anchor or ".." in Path(path).parts:
            raise InputError(f"{name}: {MODULES} lists {module!r}, which is no module in its folder. Correct it.")
    return listed


def _module_settings(name: str, module: dict[str, str]) -> Any:
    settings = read_json(name, file := f"{module['path']}/config.json")
    if not settings and _kind(module) in ("Pooling", "Dense", "LayerNorm"):
        raise InputError(f"{name} lacks {file}, which its {MODULES} lists. Copy or download it again.")
    return settings


def _cannot_run(name: str, what: str) -> InputError:
    return InputError(
        f"{name} has {what}, which cannot be run here. Use it with sentence-transformers, or give "
        "`pooling` to set its modules aside."
    )
