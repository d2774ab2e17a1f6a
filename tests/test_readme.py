import json
import re
import shlex
import shutil
from pathlib import Path

from support.task_files import classify_rows, write_rows

README = (Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8")
# The `sh` block builds the environment and runs these tests, so it is not among them.
EXAMPLES = re.findall(r"```(bash|python)\n(.*?)```", README, re.DOTALL)


def test_the_examples_run_in_order(cli, corpus, download, tmp_path, monkeypatch, capsys):
    download("FacebookAI/roberta-base")
    shutil.copytree(corpus, tmp_path / "my-text")
    write_rows(tmp_path / "reviews.csv", classify_rows(16))
    write_rows(tmp_path / "more-reviews.csv", classify_rows(4, seed=1))
    shutil.copy(corpus / "00.txt", tmp_path / "lines.txt")
    monkeypatch.chdir(tmp_path)
    assert {language for language, _ in EXAMPLES} == {"bash", "python"}
    for language, code in EXAMPLES:
        if language == "python":
            exec(code, {})
            continue
        code = code.replace("--minutes 10", "--steps 1 --batch-size 1").replace("--task", "--max_steps 1 --task")
        for line in code.splitlines():
            program, *arguments = shlex.split(line)
            outcome = cli(*arguments)
            assert (program, outcome.code) == ("roberta-repro", 0), f"{line}\n{outcome.err}"
            assert outcome.out.strip(), line
    assert json.loads(Path("classifier/config.json").read_text())["finetuning"]["columns"]["text"] == "text"
    assert "token_str" in capsys.readouterr().out
    for large in ("adapted", "classifier"):  # Gigabytes, which pytest would keep.
        shutil.rmtree(large)
