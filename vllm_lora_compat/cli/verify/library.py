"""Holds a pooling server against what sentence-transformers does around the model.

The probes that give the verdict are short, and have no input_type. These reach the rest of the folder.
"""

import importlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any

from vllm_lora_compat.adapter.extras.inputs import DOCUMENT, QUERY, Inputs
from vllm_lora_compat.cli.verify import judging
from vllm_lora_compat.cli.verify.client import Client, ServerError, scaled
from vllm_lora_compat.refusal import printable

_MOST_PROMPTS = 8
_MOST_COMPUTED = 2048  # tokens; of a longer text only the count is compared, which needs no model
_MOST_SENT = 65_536


@dataclass(frozen=True)
class Reply:
    """The server's, to one text or pair."""

    text: tuple[str, ...]
    input_type: str | None
    is_long: bool
    values: list[float]
    tokens: int


def load(folder: Path, inputs: Inputs) -> Any:
    library = importlib.import_module("sentence_transformers")
    kind = library.SentenceTransformer if inputs.is_embedder else library.CrossEncoder
    return kind(str(folder), device="cpu").float()


def features(model: Any, text: tuple[str, ...], input_type: str | None = None) -> dict[str, Any]:
    """What the library gives its model."""
    prompt = model.prompts.get(input_type or model.default_prompt_name)
    task = {"task": input_type} if input_type in (QUERY, DOCUMENT) and len(text) == 1 else {}
    return dict(model.preprocess([text if len(text) == 2 else text[0]], prompt=prompt, **task))


def ask(client: Client, name: str, inputs: Inputs, prompt: str, takes_pairs: bool) -> list[Reply]:
    """While the server runs. A request that it refuses is no wrong answer, and is left out."""
    room = min(max(card.get("max_model_len") or 0 for card in client.models().values()), _MOST_SENT)
    words, replies = prompt.split() or ["a"], []
    named = [
        each
        for each, own in inputs.prompts.items()
        if own or inputs.default_prompt or inputs.lengths.get(each)
    ]
    for input_type in (None, *(named[:_MOST_PROMPTS] if inputs.is_embedder else ())):
        longest = inputs.longest(input_type if input_type in inputs.lengths else "", 0, 0)
        # Each word is at least one token. Only as many are added as it takes to pass the limit.
        long = (
            [" ".join(words[index % len(words)] for index in range(longest + 1))]
            if 0 < longest < room
            else []
        )
        for text in (prompt, *long, *_shorter(long)):
            texts = (prompt, text) if takes_pairs else (text,)
            try:
                values, tokens = _answer(client, name, texts, inputs.is_embedder, input_type)
            except ServerError as error:
                if error.code != HTTPStatus.BAD_REQUEST:
                    raise
            else:
                replies.append(Reply(texts, input_type, text is not prompt, values, tokens))
    return replies


def _shorter(texts: list[str]) -> Iterator[str]:
    """A server that does not cut may reject the whole text, and still answer a part that is too long."""
    return (text[: len(text) * eighths // 8] for text in texts for eighths in (6, 4, 2, 1))


def _answer(
    client: Client, name: str, texts: tuple[str, ...], is_embedder: bool, input_type: str | None
) -> tuple[list[float], int]:
    if is_embedder:
        return client.vector(name, texts[0], input_type)
    return client.score(name, *texts) if len(texts) == 2 else client.probabilities(name, texts[0])


def faults(model: Any, replies: list[Reply], is_embedder: bool, noise: float) -> Iterator[str]:
    for reply in replies:
        subject = f"a {'long ' * reply.is_long}{'pair' if len(reply.text) == 2 else 'text'}"
        subject += f" with the input_type '{printable(reply.input_type)}'" if reply.input_type else ""
        given = features(model, reply.text, reply.input_type)
        if (tokens := int(given["attention_mask"].sum())) != reply.tokens:
            yield f"The server reads {subject} as {reply.tokens} tokens, and its library as {tokens}."
        elif tokens <= _MOST_COMPUTED:
            output = model(given)
            if is_embedder:
                expected = output["sentence_embedding"][0, : model.truncate_dim].tolist()
                sizes = [math.hypot(*each) or 1.0 for each in (reply.values, expected)]
                error = judging.distance([scaled(reply.values)], [scaled(expected)])
                error = max(error, abs(sizes[0] / sizes[1] - 1))
            else:
                error = judging.distance([reply.values], [model.activation_fn(output["scores"])[0].tolist()])
            if not error <= judging.CLEAR * noise:
                yield f"The server's answer to {subject} is not its library's."
