from contextlib import ExitStack

import pytest
from filelock import FileLock

from tokenization.errors import InputError
from trainer_scripts.files.folders import scratch_folder


def test_a_run_that_starts_just_as_another_ends_keeps_its_lock(tmp_path, monkeypatch):
    scratch, release = tmp_path / "scratch", FileLock.release
    with ExitStack() as second_run:

        def release_to_the_second_run(lock, force=False):
            if force:  # An earlier lock is being collected.
                return
            monkeypatch.undo()
            release(lock)
            second_run.enter_context(scratch_folder(scratch, tmp_path))

        with scratch_folder(scratch, tmp_path):
            monkeypatch.setattr(FileLock, "release", release_to_the_second_run)
        with pytest.raises(InputError, match="in use by another run"), scratch_folder(scratch, tmp_path):
            pass
    assert not scratch.exists()
