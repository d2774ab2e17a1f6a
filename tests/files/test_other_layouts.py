"""A layout that is not read is refused by its name, and the lines in docs/data.md convert it."""

import io
import json
import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.usefixtures("one_fold")

PAGE = (Path(__file__).parents[2] / "docs/data.md").read_text(encoding="utf-8")
FRAME, *CONVERTERS = re.findall(r"```python\n(.*?)```", PAGE.partition("## Other layouts")[2], re.DOTALL)
FIRST, SECOND = "Zoë's ferry, at last", "It rains"


def studio_task(text, *choices, **more):
    return {"data": {"text": text}, "annotations": [{"result": [{"value": {"choices": choices}}], **more}]}


ONE_EACH = [{"text": FIRST, "label": "travel"}, {"text": SECOND, "label": "weather"}]
SEVERAL = [{"text": FIRST, "label": ["travel"]}, {"text": SECOND, "label": ["travel", "weather"]}]
STUDIO = [studio_task(FIRST, "travel"), studio_task(SECOND, "travel", "weather"), studio_task("?", was_cancelled=True)]
CATS = [
    {"text": FIRST, "cats": {"travel": 1, "weather": 0}},
    {"text": SECOND, "cats": {"travel": 1.0, "weather": True}},
]
ARFF = "% Notes\n%\n%\n@RELATION a\n@attribute 'text' string\n@attribute label {travel,weather}\n@data\n"
# By the name that the docs use: its files, its layout's name, and the rows in it.
LAYOUTS = {
    "export.json": ({"export.json": json.dumps(STUDIO)}, "Label Studio's export", SEVERAL),
    "export.csv": (
        {"export.csv": f'text,label\n"{FIRST}",travel\n{SECOND},"{{""choices"": [""travel"", ""weather""]}}"\n'},
        "line 3: column 'label' is in a layout that is not read here: Label Studio's export of several choices",
        SEVERAL,
    ),
    "cats.jsonl": ({"cats.jsonl": "\n".join(map(json.dumps, CATS))}, "spaCy's cats", SEVERAL),
    "rows.arff": (
        {"rows.arff": ARFF + "'Zoë\\'s ferry, at last',travel\n% So\n'It\\nrains', weather\n"},
        "ARFF",
        ONE_EACH,
    ),
    "by-class": ({"by-class/travel/1.txt": FIRST, "by-class/weather/2": SECOND}, "a folder for each class", ONE_EACH),
    "standoff": (
        {
            "standoff/a.txt": "Hi.\r\nZoë saw Bath",
            "standoff/a.ann": "T1\twho 5 8\tZoë\nT2\twhere 13 17\tBath\nR1\tIn T1 T2\n",
        },
        "BRAT's standoff format",
        [{"text": "Hi.\r\nZoë saw Bath", "entities": [[5, 8, "who"], [13, 17, "where"]]}],
    ),
}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for contents, *_ in LAYOUTS.values():
        for name, content in contents.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_bytes(content.encode())


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_is_refused_by_its_name_and_the_docs_convert_it(cli, base, name):
    _, layout, rows = LAYOUTS[name]
    flags = ["--task", "tag" if name == "standoff" else "classify", "--no-few-shot", "--max_steps", 1, "--out", "out"]
    cli("finetune", base, "--train", name, *flags).refused(name, layout, "docs/data.md", '"Other layouts"')
    [converter] = [code for code in CONVERTERS if f'"{name}"' in code]
    exec(FRAME.replace("rows = ...\n", converter), {})
    assert list(map(json.loads, Path("rows.jsonl").read_text().splitlines())) == rows
    more = [row | {"text": f"{row['text']} {number}"} for row in rows for number in range(20)]
    Path("more.jsonl").write_text("\n".join(map(json.dumps, more)))
    outcome = cli("finetune", base, "--train", "more.jsonl", *flags)
    assert outcome.code == 0, outcome.err


@pytest.mark.parametrize(
    ("name", "layout"), [("export.json", "Label Studio"), ("rows.arff", "ARFF"), ("standoff/a.ann", "BRAT")]
)
def test_no_command_takes_it_for_text(cli, base, tuned, name, layout):
    for command in [
        ["predict", tuned("classify")[0], name],
        ["predict", tuned("tag")[0], name],
        ["evaluate", tuned("tag")[0], name],
        ["evaluate", base, name],
        ["score", base, name],
        ["embed", base, name, "--out", "vectors.npy"],
        ["shrink", base, name, "--out", "out"],
        ["tokenizer", name, "--out", "out"],
    ]:
        cli(*command).refused(str(Path(name)), layout)


def test_neither_a_pipe_nor_brats_text_slips_through(cli, base, tuned, monkeypatch):
    cli("evaluate", tuned("tag")[0], "standoff/a.txt").refused("BRAT")
    assert cli("predict", tuned("tag")[0], "standoff/a.txt").code == 0
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"@relation a\n")))
    cli("score", base, "-").refused("standard input", "ARFF")


@pytest.mark.parametrize(
    ("name", "given", "phrase"),
    [
        ("a.xml", "a.xml", "not read here: XML"),
        ("train.spacy", "train.spacy", "spaCy's DocBin"),
        ("set/train/a.csv", "set", f"such as {Path('set/train/a.csv')}"),
        ("set/a.txt", "set", "If each file is a text, docs/data.md"),
        ("set/dataset_dict.json", "set", "load_from_disk"),
        ("set/.hidden", "set", "without files"),
    ],
)
def test_other_files_and_folders_get_a_true_cause(cli, tuned, name, given, phrase):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("<rows>\n")
    cli("predict", tuned("classify")[0], given).refused(phrase)
