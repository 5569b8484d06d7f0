"""Holds an engine's answers against PEFT's."""

import functools
from dataclasses import dataclass

import numpy
import PIL.Image
import torch
import transformers

from tests.support.machine import GPU_DTYPE
from tests.support.models import IMAGE_PROMPT

TOLERANCE = 1e-3  # float32 agrees to about 1e-5
HALF_TOLERANCE = 3e-2
EFFECT = 10  # how many times the tolerance an adapter must move the answer for a match to mean something
if GPU_DTYPE == "bfloat16":  # eight times as coarse as float16
    TOLERANCE, HALF_TOLERANCE, EFFECT = 0.15, 0.15, 3
elif GPU_DTYPE:
    TOLERANCE = HALF_TOLERANCE = 0.015
PROMPT = [17, 301, 45, 302, 120, 9, 377, 64, 300, 88]
IMAGE = PIL.Image.fromarray(numpy.random.default_rng(1).integers(0, 255, (56, 84, 3), dtype="uint8"))


@dataclass
class Completion:
    prompt: list | None  # None for the image prompt
    tokens: list
    logprobs: list  # {token: logprob} at each of the last positions, the prompt's included if asked for


@functools.cache
def untuned(base):
    return base.load()


def inputs_of(model, prompt, base):
    for module in (module for module in model.modules() if "rope_deltas" in vars(module)):
        module.rope_deltas = None  # Qwen2-VL would reuse the last call's positions
    if prompt is not None:
        return {"input_ids": torch.tensor([prompt])}
    processor = transformers.AutoProcessor.from_pretrained(base.path)
    return dict(processor(text=[IMAGE_PROMPT], images=[IMAGE], return_tensors="pt"))


@torch.no_grad()
def error(model, completion, base):
    """The largest difference in log-probability, with the model given the engine's own tokens."""
    inputs = inputs_of(model, completion.prompt, base)
    tail = torch.tensor([completion.tokens[:-1]], dtype=torch.long)
    for name, more in (
        ("input_ids", tail),
        ("attention_mask", tail * 0 + 1),
        ("mm_token_type_ids", tail * 0),
    ):
        if name in inputs:
            inputs[name] = torch.cat([inputs[name], more], 1)
    if inputs["input_ids"].max() >= len(model.get_input_embeddings().weight):
        return torch.inf
    expected = model(**inputs).logits[0, -len(completion.logprobs) :].float().log_softmax(-1)
    gaps = [
        abs(row[token].item() - value) if token < len(row) else torch.inf
        for row, reported in zip(expected, completion.logprobs, strict=True)
        for token, value in reported.items()
    ]
    steps = zip(expected[-len(completion.tokens) :], completion.tokens, strict=True)
    gaps += [(row.max() - row[token]).item() for row, token in steps if token < len(row)]
    return torch.tensor(gaps).nan_to_num(torch.inf).max().item()


def assert_matches_peft(adapter, completion, tolerance=TOLERANCE):
    assert error(adapter.oracle, completion, adapter.base) < tolerance
    assert error(untuned(adapter.base), completion, adapter.base) > EFFECT * tolerance


def assert_matches_base(base, completion, tolerance=TOLERANCE):
    assert error(untuned(base), completion, base) < tolerance


@torch.no_grad()
def logits(model, prompt=PROMPT):
    return model(input_ids=torch.tensor([prompt])).logits[0].float()


@torch.no_grad()
def greedy(model, prompt, count):
    tokens = []
    for _ in range(count):
        tokens.append(int(logits(model, prompt + tokens)[-1].argmax()))
    return tokens


def assert_classifies_as_peft(
    adapter, actual, prompt=PROMPT, transform=lambda scores: scores, tolerance=TOLERANCE
):
    actual = torch.as_tensor(actual)
    torch.testing.assert_close(actual, transform(logits(adapter.oracle, prompt)), atol=tolerance, rtol=0)
    assert (actual - transform(logits(adapter.untuned(), prompt))).abs().max() > EFFECT * tolerance


def log_softmax(scores):
    return scores.log_softmax(-1)


def softmax(scores):
    return scores.softmax(-1)
