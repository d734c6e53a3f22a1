#!/usr/bin/env python3
"""Measure what speculation gains on a rewritten file, and what it costs on prose.

Start two servers on the same chat model, one with --speculate off. They take turns, so that a machine whose
speed drifts treats them alike, and their answers must be equal.
"""

import argparse
import json
import statistics
import sys
import time
import urllib.request

FILE = '''def read_orders(path):
    """Return the orders in a CSV file, without those that were cancelled."""
    with open(path, newline="") as file:
        rows = list(csv.DictReader(file))
    return [row for row in rows if row["status"] != "cancelled"]


def totals_by_customer(orders):
    totals = {}
    for order in orders:
        amount = float(order["price"]) * int(order["quantity"])
        totals[order["customer"]] = totals.get(order["customer"], 0.0) + amount
    return totals


def report(path, limit=10):
    totals = totals_by_customer(read_orders(path))
    for customer in sorted(totals, key=totals.get, reverse=True)[:limit]:
        print(f"{customer:30} {totals[customer]:10.2f}")
'''
TASKS = {
    "rewrite": f"```python\n{FILE}```\n\nRename `read_orders` to `load_orders`. Reply with the whole file.",
    "prose": "Write a long story about a lighthouse keeper who finds a letter.",
}


def answer(url: str, prompt: str, tokens: int) -> tuple[str, float]:
    """A greedy answer, and the seconds from its first token to its last."""
    messages = [{"role": "user", "content": prompt}]
    body = json.dumps({"messages": messages, "max_tokens": tokens, "temperature": 0, "stream": True})
    request = urllib.request.Request(
        f"{url}/v1/chat/completions", body.encode(), {"Content-Type": "application/json"}
    )
    text, times = "", []
    with urllib.request.urlopen(request) as events:
        for line in events:
            if line.startswith(b"data: {"):
                piece = json.loads(line[6:])["choices"][0]["delta"].get("content")
                if piece:
                    text += piece
                    times.append(time.perf_counter())
    return text, times[-1] - times[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("on", help="the URL of the server that speculates")
    parser.add_argument("off", help="the URL of the other")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--tokens", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    for task in args.tasks:
        ratios = []
        for _ in range(args.rounds):
            (text, on), (same, off) = (answer(url, TASKS[task], args.tokens) for url in (args.on, args.off))
            if text != same:
                sys.exit(f"error: the answers differ:\n{text}\n---\n{same}")
            ratios.append(off / on)
            print(f"{task}: {on:.2f} s with speculation, {off:.2f} s without", flush=True)
        print(f"{task}: {statistics.median(ratios):.2f} times as fast")


if __name__ == "__main__":
    main()
