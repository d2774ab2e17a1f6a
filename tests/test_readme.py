import re
import shlex
import shutil
from pathlib import Path

README = (Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8")
# The `sh` block builds the environment and runs these tests, so it is not among them.
EXAMPLES = re.findall(r"```(bash|python)\n(.*?)```", README, re.DOTALL)


def test_the_examples_run_in_order(cli, corpus, download, tmp_path, monkeypatch):
    download("FacebookAI/roberta-base")
    shutil.copytree(corpus, tmp_path / "my-text")
    monkeypatch.chdir(tmp_path)
    assert {language for language, _ in EXAMPLES} == {"bash", "python"}
    for language, code in EXAMPLES:
        if language == "python":
            exec(code, {})
            continue
        for line in code.replace("--minutes 10", "--steps 1 --batch-size 1").splitlines():
            program, *arguments = shlex.split(line)
            outcome = cli(*arguments)
            assert (program, outcome.code) == ("roberta-repro", 0), f"{line}\n{outcome.err}"
    shutil.rmtree("adapted")  # Two gigabytes, which pytest would keep.
