"""English text that every Python has: its reference topics and its standard library's docstrings."""

import ast
import re
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path

NOT_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test", "__pycache__"}
DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


def python_documents() -> Iterator[str]:
    """One text for each topic and module, a paragraph a line.

    No paragraph comes twice, so that held-out text is really unseen.
    """
    seen = set()
    for raw in _raw_documents():
        paragraphs = []
        for block in re.split(r"\n\s*\n", raw):
            paragraph = " ".join(re.sub(r"([-=*~+#])\1{3,}", " ", block).split())
            key = re.sub(r"[\W\d]+", "", paragraph.lower())
            if key and key not in seen and paragraph.isprintable():
                seen.add(key)
                paragraphs.append(paragraph)
        if paragraphs:
            yield "\n".join(paragraphs)


def _raw_documents() -> Iterator[str]:
    from pydoc_data.topics import topics

    yield from topics.values()
    library = Path(sysconfig.get_path("stdlib"))
    tops = sorted(path for path in library.iterdir() if path.name not in NOT_LIBRARY)
    for file in (file for top in tops for file in (sorted(top.rglob("*.py")) if top.is_dir() else [top])):
        if file.suffix != ".py" or NOT_LIBRARY & set(file.relative_to(library).parts):
            continue
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(file.read_bytes())  # Parsed, not imported: some modules act on import.
        except (SyntaxError, ValueError):
            continue
        yield "\n\n".join(ast.get_docstring(node) or "" for node in ast.walk(tree) if isinstance(node, DOCUMENTED))
