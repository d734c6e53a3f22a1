#!/usr/bin/env python3
"""Flip bits from outside in a worker's memory, and require the same answer after each.

It starts a server and one CPU worker of its own on loopback, and writes to that worker through
/proc, so it needs Linux. It takes any build of Tandem: no fault injection is compiled in.
"""

import argparse
import json
import os
import random
import re
import secrets
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path
from typing import Any

# Smaller maps hold the allocator's own lists, whose damage is a crash and not a wrong answer.
LARGE = 32 << 20
QUESTION = {"prompt": "Once upon a time", "max_tokens": 8, "temperature": 0, "logprobs": 1}


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def fetch(url: str, body: dict[str, Any] | None = None) -> Any:
    data = json.dumps(body).encode() if body else None
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    with urllib.request.urlopen(request, timeout=300) as response:
        return json.load(response)


def await_ready(url: str, processes: list[subprocess.Popen[bytes]]) -> None:
    while all(process.poll() is None for process in processes):
        try:
            if fetch(f"{url}/status")["state"] == "ready":
                return
        except OSError:
            pass
        time.sleep(0.1)
    sys.exit("tandem has stopped")


def flip(pid: int, rng: random.Random) -> None:
    """Flips one bit in a page that holds something, among the large anonymous maps."""
    listed = Path(f"/proc/{pid}/maps").read_text()
    found = re.findall(r"^(\w+)-(\w+) rw-p 0+ 00:00 0 *$", listed, re.MULTILINE)
    maps = [range(int(start, 16), int(end, 16)) for start, end in found]
    maps = [addresses for addresses in maps if len(addresses) >= LARGE]
    with Path(f"/proc/{pid}/mem").open("r+b", buffering=0) as memory:
        while True:
            address = rng.choice(rng.choices(maps, [len(addresses) for addresses in maps])[0])
            if any(os.pread(memory.fileno(), 4096, address & ~4095)):
                byte = os.pread(memory.fileno(), 1, address)[0] ^ 1 << rng.randrange(8)
                os.pwrite(memory.fileno(), bytes([byte]), address)
                return


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tandem", help="the binary")
    parser.add_argument("model")
    parser.add_argument("--flips", type=int, default=20)
    args = parser.parse_args()

    port, cluster = free_port(), f"127.0.0.1:{free_port()}"
    serve = f"--port {port} --context 256 --devices none --cluster {cluster}".split()
    work = f"worker --join {cluster} --devices cpu --cache-size 0".split()
    env = {**os.environ, "TANDEM_TOKEN": secrets.token_hex(32), "RUST_LOG": "error"}
    commands = [[args.tandem, "serve", args.model, *serve], [args.tandem, *work]]
    processes = [subprocess.Popen(command, env=env) for command in commands]
    url, rng, caught, seen = f"http://127.0.0.1:{port}", random.Random(0), 0, 0
    try:
        await_ready(url, processes)
        clean = fetch(f"{url}/v1/completions", QUESTION)["choices"]
        for number in range(1, args.flips + 1):
            flip(processes[1].pid, rng)
            answer = fetch(f"{url}/v1/completions", QUESTION)["choices"]
            if answer != clean:
                sys.exit(f"flip {number} changed the answer from {clean} to {answer}")
            incidents = [new for new in fetch(f"{url}/status")["incidents"] if new["number"] > seen]
            print(f"flip {number}: {incidents[0]['cause'] if incidents else 'never read'}")
            caught, seen = caught + bool(incidents), seen + len(incidents)
        print(f"{args.flips} flips changed no answer; {caught} were read, caught and repaired")
    finally:
        for process in processes:
            process.terminate()


if __name__ == "__main__":
    main()
