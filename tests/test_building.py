"""What the build does where it cannot compile. `make test-installs` and `make wheels` try the rest."""

import zipfile

import pytest

hatch_build = pytest.importorskip("hatch_build")
wheel = pytest.importorskip("hatchling.builders.wheel")


def test_a_failed_build_is_an_error_with_the_compilers_words(tmp_path):
    target = hatch_build.TARGETS["manylinux_2_17_x86_64"]._replace(builds={})
    with pytest.raises(SystemExit, match=r"(?s)could not be compiled.*'absent.h' file not found"):
        hatch_build.compile_kernels(target, tmp_path, ["-include", "absent.h"])
    assert not list(tmp_path.iterdir())


def test_another_processor_gets_the_same_files_in_both_installs_and_no_compiler(monkeypatch, tmp_path):
    monkeypatch.setattr("packaging.tags.platform_tags", lambda: iter(["linux_riscv64"]))
    contents = []
    for folder in (hatch_build.ROOT, hatch_build.ROOT / "light-install"):
        builder = wheel.WheelBuilder(str(folder))
        (file,) = builder.build(directory=str(tmp_path / folder.name), versions=["standard"])
        assert file.endswith("py3-none-any.whl") and not builder.config.dependencies
        with zipfile.ZipFile(file) as archive:
            files = {name for name in archive.namelist() if "dist-info" not in name}
            needs_torch = b"Requires-Dist: torch" in archive.read(
                next(x for x in archive.namelist() if x.endswith("METADATA"))
            )
        contents.append((files, needs_torch))
    assert contents == [(files, True), (files, False)] and "trainer_scripts/py.typed" in files
