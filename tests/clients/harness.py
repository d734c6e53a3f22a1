"""Scores a last-word task with lm-evaluation-harness, through /v1/completions and through transformers.

It needs lm-eval[api,hf].  python tests/clients/harness.py [MODEL]
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import lm_eval
from serving import SMALL_MODEL, serving

TOLERANCE = 0.1
SENTENCES = """\
The capital of France is Paris
She put the kettle on and made a cup of tea
Water freezes into ice
He unlocked the door with his key
The sun rises in the east and sets in the west
Bees make honey
Once upon a time
The cat chased the mouse
Anna lent Bruno her bicycle, and a week later he gave it back to Anna
After Monday comes Tuesday
They lived happily ever after
A triangle has three sides
It was raining, so he opened his umbrella
The ship sailed into the harbour
She wrote the letter with a pencil
The opposite of hot is cold
The baker took the loaves out of the oven
Plants turn light into sugar by photosynthesis
The orchestra waited for the conductor
At the end of the road stood a lighthouse
""".splitlines()


def score(data: Path, backend: str, **arguments: Any) -> tuple[dict[str, Any], list[tuple[float, bool]]]:
    """The task's figures, and for each last word its log probability and whether it is the likeliest."""
    task = {
        "task": "last_word",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}},
        "test_split": "test",
        "output_type": "loglikelihood",
        "doc_to_text": "{{text.split(' ')[:-1] | join(' ')}}",
        "doc_to_target": "{{' ' + text.split(' ')[-1]}}",
        "metric_list": [{"metric": "perplexity"}, {"metric": "acc"}],
    }
    results = lm_eval.simple_evaluate(
        backend, arguments, [task], batch_size=4, device="cpu", bootstrap_iters=0
    )
    return results["results"]["last_word"], [
        each["filtered_resps"][0] for each in results["samples"]["last_word"]
    ]


def main() -> None:
    model = sys.argv[1] if sys.argv[1:] else SMALL_MODEL
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(model, "--context", "1024", "--threads", "1") as server,
    ):
        data = Path(folder, "sentences.jsonl")
        data.write_text("\n".join(json.dumps({"text": text}) for text in SENTENCES))
        ours, found = score(data, "local-completions", model=model, base_url=f"{server.url}/v1/completions")
        theirs, expected = score(data, "hf", pretrained=model, dtype="float32")
    for name, figures in [("Tandem", ours), ("transformers", theirs)]:
        print(f"{name}: accuracy {figures['acc,none']:.2f}, perplexity {figures['perplexity,none']:.3f}")
    worst = max(abs(one[0] - other[0]) for one, other in zip(found, expected, strict=True))
    print(f"the largest difference in a word's log probability is {worst:.4f}")
    assert worst <= TOLERANCE and ours["acc,none"] == theirs["acc,none"]


if __name__ == "__main__":
    main()
