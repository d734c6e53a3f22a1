"""How long a chat of 200,000 tokens takes to template and tokenize, and what a stream notices of that.

TANDEM=target/release/tandem python tests/clients/long_prompt.py MODEL [OPTIONS OF SERVE]
"""

import json
import statistics
import sys
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

from serving import ROOT, Server, serving

TOKENS = 200_000
RUNS = 5


def chat(text: str, turns: int) -> bytes:
    """The text in an odd number of messages, so that the user has the last."""
    cuts = pairwise(len(text) * turn // turns for turn in range(turns + 1))
    roles = ["user", "assistant"] * turns
    messages = [
        {"role": role, "content": text[start:end]} for role, (start, end) in zip(roles, cuts, strict=False)
    ]
    return json.dumps({"messages": messages}).encode()


def count(server: Server, body: bytes) -> tuple[int, float]:
    start = time.perf_counter()
    with urllib.request.urlopen(f"{server.url}/v1/messages/count_tokens", body) as response:
        return json.load(response)["input_tokens"], time.perf_counter() - start


def gaps(server: Server, goes_on: Callable[[int], bool]) -> str:
    body = {"prompt": "1, 2, 3,", "max_tokens": 1 << 20, "temperature": 0, "stream": True}
    times = []
    with urllib.request.urlopen(f"{server.url}/v1/completions", json.dumps(body).encode()) as response:
        for _ in filter(bytes.strip, response):
            times.append(time.perf_counter())
            if len(times) > 1 and not goes_on(len(times)):
                break
    found = [1000 * (later - earlier) for earlier, later in pairwise(times)]
    return f"median {statistics.median(found):.1f} ms, longest {max(found):.1f} ms"


def main() -> None:
    files = sorted([*ROOT.glob("docs/*.md"), *ROOT.glob("*/src/**/*.rs")])
    text = "".join(file.read_text(encoding="utf-8") for file in files)
    with serving(*sys.argv[1:], "--speculate", "off") as server, ThreadPoolExecutor() as pool:
        # The tokenizer remembers words, so only this call meets them for the first time.
        total, cold = count(server, chat(text, 1))
        print(f"{total} new tokens: {cold:.3f} s")
        text = text[: len(text) * TOKENS // total]
        for turns in [1, 2001]:
            tokens, seconds = zip(*(count(server, chat(text, turns)) for _ in range(RUNS)), strict=True)
            print(f"{tokens[0]} tokens in {turns} messages: median {statistics.median(seconds):.3f} s")
        print("between a stream's tokens, alone:", gaps(server, lambda seen: seen < 100))
        body = chat(text, 1)
        counting = pool.submit(lambda: [count(server, body) for _ in range(4 * RUNS)])
        print("beside long prompts:", gaps(server, lambda _: not counting.done()))


if __name__ == "__main__":
    main()
