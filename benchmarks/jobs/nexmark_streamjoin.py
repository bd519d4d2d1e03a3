"""Runs each Nexmark query that a line of standard input asks for, as the command does."""

import json
import os
import sys

from streamjoin.cli import command


def run(declarations: str, query: str, inputs: str, output: str, **_: object) -> None:
    places = [f"--input={name}={inputs}/{name}.jsonl" for name in ("person", "auction", "bid")]
    memory = f"--max-state={os.environ['MAX_STATE_MB']}MB"
    arguments = ["sql", *places, memory, "-o", f"{output}/out.jsonl", "--", declarations + query]
    command.main(arguments, standalone_mode=False)


if __name__ == "__main__":
    for line in sys.stdin:
        run(**json.loads(line))
        print("done", flush=True)
