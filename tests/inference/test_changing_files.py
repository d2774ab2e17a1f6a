"""A loaded model keeps its answers, or fails with a clear error, whatever happens to its files or its process."""

import json
import pickle
import shutil
import sys
from contextlib import nullcontext

import numpy as np
import pytest
from support.elsewhere import bert, embedder
from support.hub_server import Hub
from support.processes import run_python

from trainer_scripts import Embedder, InputError

TEXTS = ["the old miller sang"]
# The Hub's client reads its endpoint and whether it is offline on import, so each step is a process.
EMBED = """
import json, os, pickle, sys
from trainer_scripts import Embedder, InputError
try:
    if sys.argv[1] == "unpickle":
        model = pickle.load(open("model.pickle", "rb"))
    else:
        pickle.dump(model := Embedder("me/model", revision=sys.argv[1] or None), open("model.pickle", "wb"))
    print(json.dumps(model.embed(["the old miller sang"]).tolist()))
except InputError as error:
    print(json.dumps(str(error)))
"""
FORK = """
import faulthandler, os, sys, threading, warnings
from trainer_scripts import Embedder
warnings.simplefilter("ignore")
model = Embedder.from_pretrained(sys.argv[1])
packing, forked, pack = threading.Event(), threading.Event(), model.engine._pack
model.engine._pack = lambda layers: (packing.set(), forked.wait(), pack(layers))
(thread := threading.Thread(target=lambda: [model.embed(["a miller"]) for _ in range(4)])).start()
packing.wait()
if not (child := os.fork()):
    faulthandler.dump_traceback_later(20, exit=True)
    os._exit(len(model.embed(["a", "b"])) - 2)
forked.set()
print(os.waitpid(child, 0)[1])
"""


@pytest.fixture
def folders(tmp_path):
    return bert(tmp_path / "live"), bert(tmp_path / "other", "ForMaskedLM")


@pytest.mark.parametrize("is_cut_short", [False, True])
@pytest.mark.parametrize("copies_weights", [False, True])
def test_weights_that_are_overwritten_in_place_never_answer(folders, copies_weights, is_cut_short):
    (live, other), model = folders, Embedder(folders[0])
    model.copies_weights = copies_weights  # As in `serve`.
    before = model.embed(TEXTS)
    is_guarded = sys.platform == "win32" and not copies_weights  # Windows lets nobody write over a mapped file.
    with pytest.raises(OSError) if is_guarded else nullcontext():
        (live / "model.safetensors").write_bytes(b"" if is_cut_short else (other / "model.safetensors").read_bytes())
    if copies_weights or is_guarded:
        assert np.array_equal(model.embed(TEXTS), before)
    else:
        with pytest.raises(InputError, match="have changed since it was loaded"):
            model.embed(TEXTS)


def test_the_torch_engine_keeps_its_answers(folders, monkeypatch):
    monkeypatch.setenv("ROBERTA_REPRO_KERNELS", "reference")
    before = (model := Embedder(folders[0])).embed(TEXTS)
    shutil.copyfile(folders[1] / "model.safetensors", folders[0] / "model.safetensors")
    assert np.array_equal(model.embed(TEXTS), before)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows lets nobody delete a mapped file")
def test_once_its_folder_is_replaced_a_loaded_model_goes_on_and_no_copy_of_it_loads_the_new_one(folders):
    (live, other), loaded, waiting = folders, Embedder(folders[0]), Embedder(folders[0])
    before = loaded.embed(TEXTS)
    assert np.array_equal(pickle.loads(pickle.dumps(loaded)).embed(TEXTS), before)
    shutil.rmtree(live)
    other.rename(live)
    assert np.array_equal(loaded.embed(TEXTS), before) and pickle.dumps(Embedder(live)) != pickle.dumps(loaded)
    for model in (waiting, pickle.loads(pickle.dumps(loaded))):
        with pytest.raises(InputError, match="have changed since it was loaded"):
            model.embed(TEXTS)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no fork")
def test_a_child_that_is_forked_while_another_thread_packs_the_weights_answers(folders, tmp_path):
    assert run_python(FORK, folders[0], cwd=tmp_path).stdout == "0\n"


def test_a_model_from_the_hub_is_one_commit_and_a_file_that_is_not_cached_is_not_absent(tmp_path):
    def commit(folder):
        files = [file for file in folder.rglob("*") if file.is_file()]
        hub.repositories["me/model"] = {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}
        return hub.revision("me/model"), Embedder(folder).embed(TEXTS).tolist()

    def embed(argument="", is_offline=False):
        environment = hub.environment(tmp_path / "cache") | {"HF_HUB_OFFLINE": str(int(is_offline))}
        return json.loads(run_python(EMBED, argument, cwd=tmp_path, env=environment).stdout)

    hub = Hub()
    first, old = commit(embedder(tmp_path / "old", "cls"))
    assert embed() == embed(is_offline=True) == old
    second, new = commit(embedder(tmp_path / "new", "max"))
    assert embed("unpickle") == embed(first) == old != new == embed()
    # As if another library had fetched the new commit, without the files that it does not need.
    (tmp_path / f"cache/hub/models--me--model/snapshots/{second}/modules.json").unlink()
    refusal = embed(is_offline=True)
    assert "has no modules.json of me/model" in refusal and f"`revision` {first}" in refusal
    assert embed(first, is_offline=True) == old
    hub.shutdown()


def test_a_folder_has_no_revision(folders):
    with pytest.raises(InputError, match="`revision` is for a model on the Hub"):
        Embedder(folders[0], revision="main")
