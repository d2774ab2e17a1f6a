"""The `export` command. Each form is imported when it is asked for, since int8 needs no torch."""

import importlib.util
from dataclasses import dataclass
from pathlib import Path

from tokenization.errors import InputError, needs_full_install
from tokenization.model_files import MODEL_MARKER

from ..declarations import takes
from ..files.folders import new_folder
from ..results import Result
from ..settings import ExportSettings
from .description import describe
from .int8_export import write_int8

GRAPH_FILE = "model.onnx"


@dataclass(frozen=True)
class Exported(Result):
    format: str
    out: str
    inputs: list[str] | None = None
    outputs: list[str] | None = None
    checked_shape: str | None = None
    largest_difference: float | None = None


@takes(ExportSettings)
def export(settings: ExportSettings) -> Exported:
    """Write a model in a form that runs without this package, or in int8 for this package."""
    model, folder = describe(settings.model), Path(settings.out)
    model.check_has_no_other_head()
    if settings.to == "int8":
        with new_folder(folder, MODEL_MARKER) as staging:
            write_int8(model, staging)
        return Exported("int8", str(folder))
    with needs_full_install(f"`to` {settings.to}"):
        from .plain_export import write_onnx, write_plain
    if settings.to == "roberta":
        with new_folder(folder, MODEL_MARKER) as staging:
            write_plain(model, staging)
        return Exported("roberta", str(folder))
    if missing := [name for name in ("onnx", "onnxruntime", "onnxscript") if not importlib.util.find_spec(name)]:
        raise InputError(f'ONNX needs {", ".join(missing)}. In the project\'s folder, run: pip install ".[onnx]"')
    with new_folder(folder, GRAPH_FILE) as staging:
        checked = write_onnx(model, "Model" if settings.to == "onnx-encoder" else None, staging / GRAPH_FILE)
    return Exported("onnx", str(folder / GRAPH_FILE), **checked)
