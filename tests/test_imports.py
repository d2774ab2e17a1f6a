"""What the source may import from outside. `make lint` holds the directions inside."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

from transformers.dynamic_module_utils import get_relative_import_files, get_relative_imports

ROOT = Path(__file__).parents[1]
OURS = {"roberta_kernels", "modeling_roberta_repro", "tokenization", "trainer_scripts"}
EXTRAS = {"onnx_graph.py": "onnx", "model.py": "lora", "serve.py": "serve", "serving": "serve"}


def imported(file):
    nodes = list(ast.walk(ast.parse(file.read_text(encoding="utf-8"))))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    return {name.partition(".")[0] for name in names} - set(sys.stdlib_module_names)


def distributions(requirements):
    return {re.match(r"[\w-]+", requirement)[0].lower().replace("_", "-") for requirement in requirements}


def test_every_library_that_is_imported_is_declared():
    project, providers = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"], packages_distributions()
    for file in (file for package in OURS for file in (ROOT / package).rglob("*.py")):
        extra = project["optional-dependencies"].get(EXTRAS.get(file.name) or EXTRAS.get(file.parent.name), [])
        for name in imported(file) - OURS:
            assert distributions(providers[name]) & distributions([*project["dependencies"], *extra]), (file, name)


def test_the_code_in_a_checkpoint_is_flat_and_needs_only_torch_and_transformers():
    entry = ROOT / "modeling_roberta_repro/modeling.py"
    files = {entry, *map(Path, get_relative_import_files(entry))}
    assert {file.stem for file in files} == {"modeling", *get_relative_imports(entry)}
    assert len(files) <= 15
    assert set().union(*map(imported, files)) == {"numpy", "torch", "transformers"}  # It brings NumPy.
