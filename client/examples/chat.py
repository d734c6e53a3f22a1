"""Ask a question over gRPC, print the answer as it comes, and check its digest.

It needs grpcio-tools.
python client/examples/chat.py 127.0.0.1:8080 "Name three rivers."
"""

import hashlib
import os
import sys
from pathlib import Path

import grpc


def main() -> None:
    address, question = sys.argv[1:]
    # This compiles inference.proto, which it looks for in the folders of sys.path.
    sys.path.append(str(Path(__file__).parents[2] / "proto"))
    types, services = grpc.protos_and_services("inference.proto")
    key = os.environ.get("TANDEM_API_KEY")
    metadata = [("authorization", f"Bearer {key}")] if key else []

    request = types.ChatRequest(messages=[types.Message(content=question)], options={"max_tokens": 200})
    digest, end = hashlib.sha256(), None
    with grpc.insecure_channel(address) as channel:
        for update in services.InferenceStub(channel).Chat(request, metadata=metadata, timeout=300):
            digest.update(update.token.id.to_bytes(4, "little"))
            print("".join(piece.text for piece in update.pieces), end="", flush=True)
            end = update.end

    if end is None or end.digest != digest.digest():
        sys.exit("the answer's tokens do not match its digest")
    level, repairs = types.Verify.Name(end.integrity.verify), len(end.integrity.repairs)
    print(f"\n[{end.usage.completion_tokens} tokens match their digest; {level}, {repairs} repairs]")


if __name__ == "__main__":
    main()
