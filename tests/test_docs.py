import inspect
import json
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
from support.task_files import classify_rows, tag_rows, write_rows

import modeling_roberta_repro
import trainer_scripts

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    """The `sh` blocks install, run these tests or never end, so they are not among them."""
    return re.findall(r"```(bash|python)\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


@pytest.fixture
def files(corpus, tmp_path, monkeypatch):
    shutil.copytree(corpus, tmp_path / "my-text")
    write_rows(tmp_path / "reviews.csv", classify_rows(16))
    write_rows(tmp_path / "more-reviews.csv", classify_rows(4, seed=1))
    write_rows(tmp_path / "unlabelled.csv", [{"text": row["text"]} for row in classify_rows(40, seed=2)])
    write_rows(tmp_path / "tickets.csv", [*classify_rows(8), {"text": "The sailor sang.", "label": ""}])
    write_rows(tmp_path / "names.jsonl", tag_rows(20))
    shutil.copy(corpus / "00.txt", tmp_path / "lines.txt")
    monkeypatch.chdir(tmp_path)


def test_the_readmes_examples_run_in_order(cli, files, base, download, capsys, one_fold):
    download("FacebookAI/roberta-base")
    assert {language for language, _ in examples("README.md")} == {"bash", "python"}
    for language, code in examples("README.md"):
        if language == "python":
            exec(code.replace('finetune("FacebookAI/roberta-base"', f"finetune({str(base)!r}"), {})
            continue
        code = code.replace("--minutes 10", "--steps 1 --batch-size 2").replace("--task", "--max_steps 1 --task")
        code = code.replace("FacebookAI/roberta-base", str(base)).replace(" verify", " verify my-model")
        for line in code.splitlines():
            program, *arguments = shlex.split(line)
            outcome = cli(*arguments)
            assert (program, outcome.code) == ("roberta-repro", 0), f"{line}\n{outcome.err}"
            assert outcome.out.strip(), line
    assert json.loads(Path("classifier/config.json").read_text())["finetuning"]["columns"]["text"] == "text"
    assert "Label(label=" in capsys.readouterr().out


@pytest.mark.parametrize("library", ["datasets", "ray"])
def test_the_api_labels_rows_in_other_processes(files, library):
    pytest.importorskip(library, reason="`make test-ray` installs it")
    first, *others = (code.replace("minutes=10", "steps=1, size='tiny'") for _, code in examples("docs/python.md"))
    exec(first + next(code for code in others if library in code), names := {"__name__": "example"})
    assert sorted(names["labelled"]["guess"]) == sorted(x.label for x in names["classifier"].predict(names["frame"]))


def test_search_is_handed_over_to_other_libraries(files, base, download):
    download("sentence-transformers/all-MiniLM-L6-v2")
    shutil.copytree(base, "my-model")
    mixing, training = (code for _, code in examples("docs/python.md") if "bm25s" in code or "Trainer(" in code)
    exec(mixing, names := {})
    assert [names["search"](query)[0][:4] for query in ("27B", "puppy leash", "the")][:2] == ["Form", "Dogs"]
    exec(training, names)
    ours, before = (x.embed(["permit"]) for x in (names["embedder"], trainer_scripts.Embedder(base)))
    assert ours == pytest.approx(names["model"].encode(["permit"]), abs=1e-4) and (ours != before).any()


def test_every_link_leads_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8")) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in titles], (page.name, anchor)


def test_the_api_reference_is_that_of_the_docstrings():
    maker = runpy.run_path(str(ROOT / "docs/make_reference.py"))
    assert maker["reference"]() == maker["PAGE"].read_text(encoding="utf-8"), "Run: python docs/make_reference.py"


def test_every_public_function_explains_each_argument():
    for name, methods in runpy.run_path(str(ROOT / "docs/make_reference.py"))["METHODS"].items():
        owner = getattr(trainer_scripts, name, None) or getattr(modeling_roberta_repro, name)
        functions = [getattr(trainer_scripts, x) for x in trainer_scripts.__all__ if x.islower()]
        for function in [*functions, *(getattr(owner, method) for method in methods)]:
            for argument in inspect.signature(function).parameters.keys() - {"self"}:
                assert re.search(rf"(?m)^ +{argument}: [A-Z\"]", function.__doc__), (function.__name__, argument)
