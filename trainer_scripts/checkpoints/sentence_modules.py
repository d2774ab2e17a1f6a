"""What sentence-transformers keeps beside an encoder: how its states become one vector, or its logit a score.

Shapes: S = texts, L = padded length, D = hidden size.
"""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedConfig
from transformers.modeling_utils import load_state_dict

from tokenization.errors import InputError, first_line
from tokenization.tokenizer_files import find_file

MODULES, OWN_SETTINGS = "modules.json", "config_sentence_transformers.json"
ENCODER_SETTINGS = [f"sentence_{kind}_config.json" for kind in ("bert", "roberta", "camembert", "xlm-roberta")]
WEIGHTS = ("model.safetensors", "pytorch_model.bin")
# From states [S, L, D], which are zero where the mask [S, L, 1] is. Older checkpoints join them in this order.
POOLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda states, mask: states[:, 0],
    "max": lambda states, mask: states.masked_fill(mask == 0, -torch.inf).amax(1),
    "mean": lambda states, mask: states.sum(1) / mask.sum(1),
    "mean_sqrt_len_tokens": lambda states, mask: states.sum(1) / mask.sum(1).sqrt(),
    "weightedmean": lambda states, mask: (states * mask.cumsum(1)).sum(1) / (mask * mask.cumsum(1)).sum(1),
    "lasttoken": lambda states, mask: states[range(len(states)), mask.sum((1, 2)) - 1],
}
Step = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class TextSettings:
    """What sentence-transformers does to a text before its tokenizer has it. The defaults do nothing."""

    max_length: int | None = None
    lower_case: bool = False
    prompt: str = ""


@dataclass(frozen=True)
class SentenceModules:
    """The defaults are for a model that has none."""

    poolings: list[str] = field(default_factory=lambda: ["mean"])
    steps: list[Step] = field(default_factory=list)
    text: TextSettings = TextSettings()
    dimensions: int | None = None

    def vectors(self, states: Tensor, mask: Tensor) -> Tensor:
        vectors = torch.cat([POOLINGS[name](states, mask[:, :, None]) for name in self.poolings], dim=1).cpu()
        for step in self.steps:
            vectors = step(vectors)
        return vectors[:, : self.dimensions]


def has_modules(name: str) -> bool:
    return bool(_listed(name))


def load_modules(name: str) -> SentenceModules:
    if not (listed := _listed(name)):
        return SentenceModules()
    kinds = [_kind(module) for module in listed]
    pooled = kinds[:2] == ["Transformer", "Pooling"] and not listed[0]["path"]
    if not pooled or not set(kinds[2:]) <= {"Normalize", "Dense", "LayerNorm", "Dropout"}:
        raise _cannot_run(name, f"the modules {', '.join(kinds)}")
    own, pooling = _settings(name, OWN_SETTINGS), _module_settings(name, listed[1])
    marked = {key.removeprefix("pooling_mode_") for key, value in pooling.items() if value is True}
    modes = [mode for mode in POOLINGS if marked & {mode, f"{mode}_token", f"{mode}_tokens"}] or ["mean"]
    modes = [named] if isinstance(named := pooling.get("pooling_mode", modes), str) else named
    text = text_settings(name)
    if not set(modes) <= set(POOLINGS) or (text.prompt and not pooling.get("include_prompt", True)):
        raise _cannot_run(name, f"a Pooling module with {pooling}")
    steps = [_step(name, module) for module in listed[2:] if _kind(module) != "Dropout"]
    return SentenceModules(modes, steps, text, own.get("truncate_dim"))


def text_settings(name: str) -> TextSettings:
    if not has_modules(name):
        return TextSettings()
    own = _settings(name, OWN_SETTINGS)
    encoder: dict[str, Any] = next(filter(None, (_settings(name, file) for file in ENCODER_SETTINGS)), {})
    saved = encoder.get("processing_kwargs") or {}
    for_tokenizer = {**saved.get("text", {}), **saved.get("common", {})}
    max_length = for_tokenizer.pop("max_length", None) or encoder.get("max_seq_length")
    is_cut_as_usual = for_tokenizer.pop("truncation", True) in (True, "longest_first")
    if not is_cut_as_usual or for_tokenizer.keys() - {"padding", "pad_to_multiple_of", "return_tensors"}:
        raise _cannot_run(name, f"the processing_kwargs {saved}")
    prompt = (own.get("prompts") or {}).get(own.get("default_prompt_name")) or ""
    return TextSettings(max_length, bool(encoder.get("do_lower_case")), prompt)


def score_activation(name: str, config: PreTrainedConfig) -> Step:
    """What turns a model's one logit into `CrossEncoder`'s score. That is a sigmoid unless the model names another."""
    own, in_config = _settings(name, OWN_SETTINGS), getattr(config, "sentence_transformers", None) or {}
    older = getattr(config, "sbert_ce_default_activation_function", None)
    path = own.get("activation_fn") or in_config.get("activation_fn") or older
    return _activation(name, path) if path else torch.sigmoid


def copy_modules(name: str, folder: Path) -> None:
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
    kind, settings = _kind(module), _module_settings(name, module)
    if {settings.get(f"module_{side}_name") for side in ("input", "output")} - {None, "sentence_embedding"}:
        raise _cannot_run(name, f"a {kind} module with {settings}")
    if kind == "Normalize":
        return functional.normalize
    if not (file := next(filter(None, (find_file(name, f"{module['path']}/{file}") for file in WEIGHTS)), None)):
        raise InputError(f"{name} lacks the weights of its module {module['path']}. Copy or download it again.")
    weights = {key: weight.float() for key, weight in load_state_dict(str(file)).items()}
    if kind == "LayerNorm":
        return lambda x: functional.layer_norm(x, x.shape[1:], weights["norm.weight"], weights["norm.bias"])
    activation = _activation(name, settings.get("activation_function", "torch.nn.Tanh"))

    def dense(vectors: Tensor) -> Tensor:
        output = activation(functional.linear(vectors, weights["linear.weight"], weights.get("linear.bias")))
        if not settings.get("use_residual"):
            return output
        return output + (vectors @ weights["residual.weight"].T if "residual.weight" in weights else vectors)

    return dense


def _activation(name: str, path: str) -> Step:
    kind = path.rpartition(".")[2]
    if not path.startswith("torch.nn.") or kind not in ("Identity", "Tanh", "Sigmoid", "ReLU", "GELU", "SiLU"):
        raise _cannot_run(name, f"the activation {path}")
    activation: nn.Module = getattr(nn, kind)()
    return activation


def _kind(module: dict[str, str]) -> str:
    return module["type"].rpartition(".")[2] if module["type"].startswith("sentence_transformers.") else module["type"]


def _listed(name: str) -> list[dict[str, str]]:
    listed = list(_settings(name, MODULES))
    for module in listed:
        path = module.get("path") if isinstance(module, dict) and isinstance(module.get("type"), str) else None
        if not isinstance(path, str) or Path(path).anchor or ".." in Path(path).parts:
            raise InputError(f"{name}: {MODULES} lists {module!r}, which is no module in its folder. Correct it.")
    return listed


def _module_settings(name: str, module: dict[str, str]) -> Any:
    settings = _settings(name, file := f"{module['path']}/config.json")
    if not settings and _kind(module) in ("Pooling", "Dense", "LayerNorm"):
        raise InputError(f"{name} lacks {file}, which its {MODULES} lists. Copy or download it again.")
    return settings


def _settings(name: str, file: str) -> Any:
    try:
        return json.loads(found.read_bytes()) if (found := find_file(name, file)) else {}
    except ValueError as error:
        raise InputError(f"{name}: {file} is damaged ({first_line(error)}). Copy or download it again.") from None


def _cannot_run(name: str, what: str) -> InputError:
    return InputError(
        f"{name} has {what}, which cannot be run here. Use it with sentence-transformers, or give "
        "`pooling` to set its modules aside."
    )
