"""Saves each row's adapter and PEFT's answers. It runs in an environment with the newest PEFT, and no engine.

python -m tests.comparison.newest_peft FOLDER, where FOLDER/bases.json says where the base models are.
"""

import json
import shutil
import sys
from pathlib import Path

import peft
import torch

from tests.comparison.rows import GROUPS
from tests.support.adapters import train
from tests.support.models import Base, make_tokenizer
from tests.support.oracle import inputs_of


@torch.no_grad()
def answer(model, base, prompt, as_digits=False):
    """The log-probability of each next token or label."""
    scores = model(**inputs_of(model, prompt, base)).logits[0]
    scores = (scores[-1] if scores.ndim == 2 else scores).log_softmax(-1).tolist()
    digits = make_tokenizer().convert_tokens_to_ids(list("0123456789")) if as_digits else range(len(scores))
    return dict(zip(digits, scores, strict=False))


def main(folder):
    made = {"peft": peft.__version__, "rows": {}}
    for name, (path, model_class) in json.loads((folder / "bases.json").read_text()).items():
        group, base = GROUPS[name], Base(Path(path), model_class)
        untuned = [answer(base.load(), base, prompt) for prompt in group.prompts]
        for seed, (row, fields) in enumerate(group.rows.items()):
            adapter = train(base, seed=seed, **fields)
            as_digits = name != "pooling" and bool(adapter.labels)
            made["rows"][row] = {
                "path": str(shutil.copytree(adapter.path, folder / adapter.name)),
                "tuned": [answer(adapter.oracle, base, prompt, as_digits) for prompt in group.prompts],
                "untuned": untuned,
            }
    (folder / "made.json").write_text(json.dumps(made))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
