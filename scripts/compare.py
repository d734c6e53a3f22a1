#!/usr/bin/env python3
"""Measure Tandem beside one or more llama-bench commands, on the same GGUF file.

The engines take turns, so that a machine whose speed drifts treats them alike. A command may carry
options of its own, as in --peer 'llama-bench -fa 1 -ub 1024'.
"""

import argparse
import json
import shlex
import statistics
import subprocess
import sys
from dataclasses import dataclass
from typing import Any, NamedTuple


class Speed(NamedTuple):
    """In tokens a second."""

    prefill: float
    decode: float


@dataclass(frozen=True)
class Workload:
    model: str
    prompt: int
    generate: int
    depth: int
    threads: int | None


def report(command: list[str]) -> Any:
    """The JSON that a command prints."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=True)
        return json.loads(done.stdout)
    except subprocess.CalledProcessError as error:
        sys.exit(f"error: {shlex.join(command)} ended with status {error.returncode}:\n{error.stderr}")
    except json.JSONDecodeError as error:
        sys.exit(f"error: {shlex.join(command)} did not print JSON: {error}")
    except OSError as error:
        sys.exit(f"error: cannot run {command[0]}: {error.strerror}")


def measure_tandem(command: str, work: Workload) -> Speed:
    program, *options = shlex.split(command)
    options += ["--threads", str(work.threads)] if work.threads else []
    options += ["--prompt", str(work.prompt), "--generate", str(work.generate), "--depth", str(work.depth)]
    # Both engines report their second run: llama-bench warms up by itself.
    result = report([program, "bench", work.model, *options, "--repeat", "2", "--json"])
    return Speed(result["prefill_runs"][-1], result["decode_runs"][-1])


def measure_peer(command: str, work: Workload) -> Speed:
    def speed(*test: str) -> float:
        """The best of the settings that the command lists."""
        threads = ["-t", str(work.threads)] if work.threads else []
        results = report([*shlex.split(command), "-m", work.model, *threads, *test, "-r", "1", "-o", "json"])
        return max(float(result["avg_ts"]) for result in results)

    # Tandem's depth applies to decode alone, and some forks of llama-bench lack the option.
    depth = ["-d", str(work.depth)] if work.depth else []
    return Speed(speed("-p", str(work.prompt), "-n", "0"), speed("-p", "0", "-n", str(work.generate), *depth))


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a GGUF file")
    parser.add_argument(
        "--tandem", default="tandem", metavar="COMMAND", help="the binary, and options for bench"
    )
    parser.add_argument("--peer", action="append", required=True, metavar="COMMAND", help="may be repeated")
    parser.add_argument("--prompt", type=positive, default=512, help="tokens in the prefill test")
    parser.add_argument("--generate", type=positive, default=128, help="tokens in the decode test")
    parser.add_argument(
        "--depth", type=positive, default=0, help="tokens in the context before the decode test"
    )
    parser.add_argument("--threads", type=positive, help="CPU threads for every engine")
    parser.add_argument("--rounds", type=positive, default=3, help="turns, of which the median is reported")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    work = Workload(args.model, args.prompt, args.generate, args.depth, args.threads)
    engines = [(args.tandem, measure_tandem), *((peer, measure_peer) for peer in args.peer)]
    runs: list[list[Speed]] = [[] for _ in engines]
    for turn in range(1, args.rounds + 1):
        for (command, measure), speeds in zip(engines, runs, strict=True):
            speeds.append(speed := measure(command, work))
            print(f"round {turn}: {speed.prefill:9.1f} {speed.decode:8.2f}  {command}", file=sys.stderr)

    medians = [Speed(*map(statistics.median, zip(*speeds, strict=True))) for speeds in runs]
    print("| engine | prefill, tokens/s | decode, tokens/s | Tandem's prefill | Tandem's decode |")
    print("|---|---|---|---|---|")
    for (command, _), speed in zip(engines, medians, strict=True):
        ratios = " | ".join(f"{own / other:.2f}x" for own, other in zip(medians[0], speed, strict=True))
        print(f"| `{command}` | {speed.prefill:.1f} | {speed.decode:.2f} | {ratios} |")


if __name__ == "__main__":
    main()
