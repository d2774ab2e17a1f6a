"""What only our own processes are measured for: the start of `serve`, and the sharing of weights."""

import json
import re
import subprocess
import time
import urllib.request
from contextlib import ExitStack
from pathlib import Path

PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}


def seconds_to_serve(program: Path, model: Path, text: str) -> float:
    """From starting `serve` to its first answer."""
    started = time.perf_counter()
    with subprocess.Popen([program, "serve", model, "--port", "0", "--json"], **PIPES) as server:  # type: ignore[call-overload]
        try:
            url = json.loads(server.stdout.readline())["url"]
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            direct.open(f"{url}/predict", json.dumps({"inputs": text}).encode()).read()
            return time.perf_counter() - started
        finally:
            server.terminate()


def megabytes_together(program: Path, model: Path, text: str, count: int) -> float:
    """The memory of this many processes that have each answered once. A page that they share counts once."""
    with ExitStack() as stack:
        command = [program, "predict", model, "-"]
        processes = [stack.enter_context(subprocess.Popen(command, **PIPES)) for _ in range(count)]  # type: ignore[call-overload]
        for process in processes:
            process.stdin.write(f"{text}\n".encode())
            process.stdin.flush()
            json.loads(process.stdout.readline())
        summaries = (Path(f"/proc/{process.pid}/smaps_rollup").read_text() for process in processes)
        return sum(int(size) for summary in summaries for size in re.findall(r"\bPss: +(\d+)", summary)) * 1024 / 1e6
