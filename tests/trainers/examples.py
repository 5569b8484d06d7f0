"""What every trainer learns. Each `with_*.py FOLDER` runs in that trainer's own environment."""

import json
import sys
from pathlib import Path

BASE = "HuggingFaceTB/SmolLM2-135M"
PAIRS = [("What is the capital of France?", "Paris."), ("Name a colour.", "Teal.")]
STEPS, RATE, LONGEST = 30, 1e-3, 12
CHATS = [
    {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}
    for question, answer in PAIRS
]
QUESTION = CHATS[0]["messages"][:1]


def output_folder():
    folder = Path(sys.argv[1]).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def record(adapter, base=BASE, **answer):
    """The library's own answer, from the folder as it saved it."""
    (output_folder() / "answer.json").write_text(
        json.dumps({"adapter": str(adapter), "base": base, **answer})
    )
