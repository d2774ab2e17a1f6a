"""Fresh Python processes."""

import os
import subprocess
import sys

# Makes our packages impossible to import, as for someone who never installed them.
WITHOUT_US = "import sys; sys.modules.update(modeling_roberta_repro=None, tokenization=None, trainer_scripts=None)\n"


def run_python(code, *arguments, cwd, env=None):
    done = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, "HF_MODULES_CACHE": str(cwd / "modules"), **(env or {})},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done
