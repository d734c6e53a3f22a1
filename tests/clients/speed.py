"""How fast each protocol streams, beside `tandem bench`. It needs only Python.

TANDEM=target/release/tandem python tests/clients/speed.py MODEL [--tokens N] [--rounds N] [OTHER OPTIONS]

Other options go to both commands. A host's speed drifts, so each round times them all, in a new order.
The model must not stop of its own accord, which one of random weights does not.
"""

import argparse
import json
import random
import socket
import statistics
import struct
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator
from functools import partial

from serving import TANDEM, Server, serving

DATA, HEADERS, SETTINGS, WINDOW_UPDATE = 0, 1, 4, 8
END_STREAM, END_HEADERS = 1, 4


def events(server: Server, path: str, tokens: int) -> Iterator[None]:
    """Yields at each line of a stream of server-sent events."""
    prompt = {"prompt": "a"} if path == "completions" else {"messages": [{"role": "user", "content": "a"}]}
    body = json.dumps({**prompt, "max_tokens": tokens, "temperature": 0, "stream": True})
    with urllib.request.urlopen(f"{server.url}/v1/{path}", body.encode()) as response:
        lines = []
        for line in response:
            lines.append(line)
            yield
    assert any(b'"length"' in line or b'"max_tokens"' in line for line in lines), "the model stopped early"


def frame(kind: int, flags: int, stream: int, payload: bytes) -> bytes:
    return len(payload).to_bytes(3, "big") + struct.pack(">BBI", kind, flags, stream) + payload


def updates(server: Server, tokens: int) -> Iterator[None]:
    """Yields at each frame of data from Generate, which is called over bare HTTP/2."""
    fields = {":method": "POST", ":scheme": "http", ":path": "/tandem.v1.Inference/Generate"}
    fields |= {":authority": server.address, "content-type": "application/grpc"}
    headers = "".join(f"\0{chr(len(name))}{name}{chr(len(value))}{value}" for name, value in fields.items())
    # The text "a", max_tokens as a number of two bytes, and a temperature of zero.
    request = b"\x0a\x01a\x1a\x08\x08" + bytes([tokens & 127 | 128, tokens >> 7]) + b"\x15\0\0\0\0"
    window = struct.pack(">I", 1 << 30)
    host, _, port = server.address.rpartition(":")
    with socket.create_connection((host, int(port))) as connection, connection.makefile("rb") as reader:
        connection.sendall(
            b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
            + frame(SETTINGS, 0, 0, b"\0\4" + window)
            + frame(WINDOW_UPDATE, 0, 0, window)
            + frame(HEADERS, END_HEADERS, 1, headers.encode())
            + frame(DATA, END_STREAM, 1, struct.pack(">BI", 0, len(request)) + request)
        )
        data, head = b"", bytes(9)
        while not (head[3] == HEADERS and head[4] & END_STREAM):
            head = reader.read(9)
            payload = reader.read(int.from_bytes(head[:3], "big"))
            if head[3] == DATA:
                data += payload
                yield
    count = 0
    while data:
        data, count = data[5 + int.from_bytes(data[1:5], "big") :], count + 1
    assert count == tokens, "the model stopped early"


def speed(stream: Callable[[int], Iterator[None]], tokens: int) -> float:
    times = [time.perf_counter() for _ in stream(tokens + 1)]
    return tokens / (times[-1] - times[0])


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=9)
    arguments, options = parser.parse_known_args()
    options += ["--context", "4096", "--speculate", "off"]
    bench = [TANDEM, "bench", arguments.model, "--prompt", "0", "--generate", str(arguments.tokens), "--json"]
    bench += ["--repeat", "1", *options]
    with serving(arguments.model, *options) as server:
        paths = ["completions", "chat/completions", "messages"]
        streams = {path: partial(events, server, path) for path in paths} | {"gRPC": partial(updates, server)}
        timers: dict[str, Callable[[], float]] = {
            "bench": lambda: json.loads(subprocess.check_output(bench))["decode_tok_s"],
            **{name: partial(speed, stream, arguments.tokens) for name, stream in streams.items()},
        }
        orders = (random.Random(seed).sample(list(timers), len(timers)) for seed in range(arguments.rounds))
        rounds = [{name: timers[name]() for name in order} for order in orders]
    for name in timers:
        found = statistics.median(speeds[name] for speeds in rounds)
        ratio = statistics.median(speeds[name] / speeds["bench"] for speeds in rounds)
        print(f"{name}: {found:.1f} tokens a second, {ratio - 1:+.1%}")


if __name__ == "__main__":
    main()
