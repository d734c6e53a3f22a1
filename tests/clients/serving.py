"""A `tandem serve` process, for the scripts beside this one."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
TANDEM = os.environ.get("TANDEM", str(ROOT / "target/debug/tandem"))
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Server(NamedTuple):
    url: str
    process: subprocess.Popen[str]

    @property
    def address(self) -> str:
        return self.url.partition("://")[2]


@contextmanager
def serving(model: str, *options: str) -> Iterator[Server]:
    """Gives the server once it is ready, on a free port of loopback."""
    command = [TANDEM, "serve", model, "--port", "0", "--drain", "0", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            log = []
            for line in process.stderr or []:
                log.append(line.strip())
                if line.startswith("Ready"):
                    break
            else:
                raise RuntimeError("the server ended:\n" + "\n".join(log))
            yield Server(next(line.split()[-1] for line in log if line.startswith("Listening on")), process)
        finally:
            process.terminate()
