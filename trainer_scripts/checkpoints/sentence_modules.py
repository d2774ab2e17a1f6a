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
ENCODER_SETTINGS = [
    f"sentence_{kind}_config.json"
    for kind in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
# The settings in those files that are applied here, or that change no answer. Any other is refused.
KNOWN_OWN = {"prompts", "default_prompt_name", "similarity_fn_name", "truncate_dim", "activation_fn"}
KNOWN_OWN |= {"__version__", "model_type", "requirements", "keep_in_fp32_modules"}
KNOWN_FOR_ENCODER = {"max_seq_length", "do_lower_case", "unpad_inputs", "transformer_task", "module_output_name"}
KNOWN_FOR_TOKENIZER = {"padding", "pad_to_multiple_of", "return_tensors", "trust_remote_code"}
USUAL_OUTPUTS = [{"text": {"method": "forward", "method_output_name": x}} for x in ("last_hidden_state", "logits")]
# Where a cross-encoder's config may name its activation, in newer and in older releases.
ACTIVATION_FIELDS = ("sentence_transformers", "sbert_ce_default_activation_function")
WEIGHTS = (SAFETENSORS, PICKLED)
OR_POOL_PLAINLY = ", or give `pooling` to set its modules aside"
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


@dataclass(frozen=True)
class CrossEncoding:
    """What `CrossEncoder` makes of a model with a head for sequences."""

    is_saved_by_it: bool  # Then it takes pairs alone.
    activation: str  # From its logits to its scores, as a key of `ACTIVATIONS`.

    def scores(self, logits: Floats) -> Floats:
        activated: Floats = ACTIVATIONS[self.activation](logits, np)
        return activated


def normalized(vectors: Array, xp: Any = np) -> Array:
    """Each of length 1, except that zeros stay zeros."""
    return vectors / xp.linalg.vector_norm(vectors, axis=-1, keepdims=True).clip(min=1e-12)


def has_modules(name: str) -> bool:
    return bool(_listed(name))


def load_modules(name: str) -> SentenceModules:
    listed = _listed(name)
    if (kinds := [_kind(module) for module in listed]) in ([], ["Transformer"]):
        return SentenceModules()
    if kinds[:2] != ["Transformer", "Pooling"] or not set(kinds[2:]) <= {"Normalize", "Dense", "LayerNorm", "Dropout"}:
        raise _cannot_run(name, f"the modules {', '.join(kinds)}", OR_POOL_PLAINLY)
    own, pooling = read_json(name, OWN_SETTINGS), _module_settings(name, listed[1])
    modes, text = saved_poolings(name), text_settings(name)
    weighs_by_place = "weightedmean" in modes and text.prompts and not pooling.get("include_prompt", True)
    if not set(modes) <= set(POOLINGS) or weighs_by_place:
        raise _cannot_run(name, f"a Pooling module with {pooling}", OR_POOL_PLAINLY)
    steps = [_step(name, module) for module in listed[2:] if _kind(module) != "Dropout"]
    similarity = own["similarity_fn_name"] if own.get("similarity_fn_name") in SIMILARITIES else "cosine"
    return SentenceModules(modes, steps, own.get("truncate_dim"), pooling.get("include_prompt", True), similarity)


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
    processing = encoder.pop("processing_kwargs", None) or {}
    for_call = {**processing.get("text", {}), **processing.get("common", {})}
    for_tokenizer = {**(encoder.pop("tokenizer_args", None) or {}), **(encoder.pop("processor_kwargs", None) or {})}
    lengths = for_call.pop("max_length", None), for_tokenizer.pop("model_max_length", None)
    if for_call.get("truncation") in (True, "longest_first"):
        del for_call["truncation"]
    if encoder.get("modality_config") in USUAL_OUTPUTS:
        del encoder["modality_config"]
    unknown = {key: value for key, value in (for_call | for_tokenizer).items() if key not in KNOWN_FOR_TOKENIZER}
    unknown |= {key: value for key, value in encoder.items() if key not in KNOWN_FOR_ENCODER and value}
    unknown |= {key: value for key, value in own.items() if key not in KNOWN_OWN and value}
    for key, value in unknown.items():
        raise _cannot_run(name, f"the setting {key}={value!r:.200}")
    prompts = {key: prompt or "" for key, prompt in (own.get("prompts") or {}).items()}
    default = prompts.get(own.get("default_prompt_name"), "")
    max_length = lengths[0] or lengths[1] or encoder.get("max_seq_length")
    return TextSettings(max_length, bool(encoder.get("do_lower_case")), default, prompts)


def cross_encoding(name: str, config: Config) -> CrossEncoding:
    if len(kinds := [_kind(module) for module in _listed(name)]) > 1 and "Pooling" not in kinds:
        raise _cannot_run(name, f"the modules {', '.join(kinds[1:])} after its head")
    own = read_json(name, OWN_SETTINGS)
    newer, older = (getattr(config, field, None) for field in ACTIVATION_FIELDS)
    path = own.get("activation_fn") or (newer or {}).get("activation_fn") or older
    usual = "Sigmoid" if config.num_labels == 1 else "Identity"
    is_saved_by_it = bool(newer or older) or own.get("model_type") == "CrossEncoder"
    return CrossEncoding(is_saved_by_it, _activation(name, path) if path else usual)


def check_head_is_not_in_modules(name: str) -> None:
    """For a model whose own weights hold no head."""
    if read_json(name, OWN_SETTINGS).get("model_type") == "CrossEncoder":
        raise _cannot_run(name, f"its head in the modules {', '.join(map(_kind, _listed(name)[1:]))}")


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
        raise _cannot_run(name, f"a {kind} module with {settings}", OR_POOL_PLAINLY)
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

    activation = ACTIVATIONS[_activation(name, settings.get("activation_function", "torch.nn.Tanh"))]
    return layer_norm if kind == "LayerNorm" else dense


def _activation(name: str, path: str) -> str:
    kind = path.rpartition(".")[2]
    if not path.startswith("torch.nn.") or kind not in ACTIVATIONS:
        raise _cannot_run(name, f"the activation {path}")
    return kind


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


def _cannot_run(name: str, what: str, other_remedy: str = "") -> InputError:
    return InputError(f"{name} has {what}, which cannot be run here. Use it with sentence-transformers{other_remedy}.")
