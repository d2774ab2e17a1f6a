import statistics
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from support.task_files import classify_rows, write_rows

from examples import glue


def test_the_notebook_runs_and_shows_its_results(tmp_path):
    notebook = nbformat.read(Path(glue.__file__).with_name("text_to_predictions.ipynb"), 4)
    for cell in notebook.cells:
        cell.source = cell.source.replace("steps=600", "steps=5").replace("epochs=6", "max_steps=2")
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    shown = "".join(output.get("data", {}).get("text/html", "") for output in outputs)
    assert all(word in shown for word in ("masked_loss", "majority_baseline", "probability"))
    assert not [output for output in outputs if output.get("name") == "stdout"]
    assert "step" in str([output for output in outputs if output.output_type in ("stream", "display_data")])


def test_glue_reports_the_best_median_and_resumes(base, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(glue, "RATES", (1e-3,))
    train, dev = (write_rows(tmp_path / f"{seed}.tsv", classify_rows(32, seed)) for seed in (0, 1))
    flags = [base, "sst2", "--train", train, "--eval", dev, "--epochs", 1, "--seeds", 2, "--out", tmp_path / "runs"]
    glue.main(list(map(str, flags)))
    printed = capsys.readouterr().out
    scores = [[float(file.read_text()) for file in tmp_path.glob(f"runs/*batch-{size}-*")] for size in (16, 32)]
    assert list(map(len, scores)) == [2, 2] and f"accuracy {max(map(statistics.median, scores)):.4f}" in printed
    monkeypatch.setattr(glue, "finetune", None)
    glue.main(list(map(str, flags)))
    assert capsys.readouterr().out == printed
