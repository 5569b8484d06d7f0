"""Each trainer's folder, unchanged, on a server with the flags that `check` prints."""

import json
import os
import shlex
from pathlib import Path

import pytest
import torch

from tests.support.command import report
from tests.support.models import Base
from tests.support.server import serve
from tests.trainers.examples import LONGEST

TRAINED = os.environ.get("TRAINED_FOLDERS")
pytestmark = pytest.mark.skipif(not TRAINED, reason="run by the trainers session")


@pytest.mark.parametrize(
    "path", sorted(Path(TRAINED or os.devnull).glob("*/answer.json")), ids=lambda p: p.parent.name
)
def test_answers_as_its_own_library_does(path):
    expected = json.loads(path.read_bytes())
    _, _, base, *flags = shlex.split(
        report("check", expected["adapter"], "--base", expected["base"])[1]["adapters"][0]["serve"]
    )
    name = flags[flags.index("--lora-modules") + 1].partition("=")[0]
    with serve(Base(Path(base), ""), *flags) as server:
        if "vectors" in expected:
            found = [
                each["embedding"]
                for each in server.call("/v1/embeddings", model=name, input=expected["texts"])["data"]
            ]
            torch.testing.assert_close(
                torch.tensor(found), torch.tensor(expected["vectors"]), atol=1e-4, rtol=0
            )
            return
        options = {"temperature": 0, "max_tokens": LONGEST, "return_token_ids": True}
        options |= {"logprobs": True, "top_logprobs": 5}
        reply = server.call("/v1/chat/completions", model=name, messages=expected["messages"], **options)
    (choice,) = reply["choices"]
    assert reply["prompt_token_ids"] == expected["prompt"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (expected["text"], "stop")
    if "likeliest" in expected:
        found = [each["logprob"] for each in choice["logprobs"]["content"][0]["top_logprobs"]]
        assert found == pytest.approx(expected["likeliest"], abs=1e-3)
