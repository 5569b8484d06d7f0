"""Holds a pooling server against what sentence-transformers does around the model.

The probes that give the verdict are short, and have no input_type. These reach the rest of the folder.
"""

from __future__ import annotations

import contextlib
import importlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from http import HTTPStatus
from itertools import cycle, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vllm_lora_compat.adapter.extras.inputs import DOCUMENT, QUERY, Inputs
from vllm_lora_compat.cli.client import Client, ServerError, scaled
from vllm_lora_compat.cli.verify import judging
from vllm_lora_compat.refusal import printable

if TYPE_CHECKING:
    from torch import Tensor

_MOST_PROMPTS = 8
_MOST_COMPUTED = 2048  # tokens; of a longer text only the count is compared, which needs no model
_MOST_SENT = 65_536


@dataclass(frozen=True)
class Reply:
    """The server's, to one text or pair."""

    text: tuple[str, ...]
    input_type: str | None
    dimensions: int | None
    values: list[float]
    tokens: int
    is_long: bool = False


def load(folder: Path, inputs: Inputs) -> Any:
    library = importlib.import_module("sentence_transformers")
    kind = library.SentenceTransformer if inputs.is_embedder else library.CrossEncoder
    return kind(str(folder), device="cpu").float()


def features(model: Any, text: tuple[str, ...], input_type: str | None = None) -> dict[str, Tensor]:
    """What the library gives its model."""
    prompt = model.prompts.get(input_type or model.default_prompt_name)
    task = {"task": input_type} if input_type in (QUERY, DOCUMENT) and len(text) == 1 else {}
    return dict(model.preprocess([text if len(text) == 2 else text[0]], prompt=prompt, **task))


@dataclass(frozen=True)
class Asking:
    """While the server runs. A request that it refuses is no wrong answer, and is left out."""

    client: Client
    name: str
    inputs: Inputs
    prompt: str
    takes_pairs: bool

    def replies(self) -> list[Reply]:
        inputs, cards = self.inputs, self.client.models().values()
        room = max(card.get("max_model_len") or 0 for card in cards) or _MOST_SENT
        named = [each for each in inputs.prompts if self._is_distinct(each)]
        found = [self._reply(self.prompt.upper())]
        for input_type in (None, *named[: _MOST_PROMPTS * inputs.is_embedder]):
            found.append(self._reply(self.prompt, input_type))
            if 0 < (longest := inputs.longest(inputs.choose(input_type)[1], 0, 0)) < min(room, _MOST_SENT):
                found.append(self._long_reply(longest, input_type))
        if inputs.is_embedder and found[0]:
            found.append(self._reply(self.prompt, dimensions=len(found[0].values) // 2))
        return list(filter(None, found))

    def _is_distinct(self, input_type: str) -> bool:
        """Every embedder has the names query and document, which often change nothing."""
        inputs, (prompt, task) = self.inputs, self.inputs.choose(input_type)
        has_own_length = inputs.lengths[task] != inputs.lengths[""]
        return prompt != inputs.default_prompt or has_own_length or bool(task and inputs.messages)

    def _long_reply(self, longest: int, input_type: str | None) -> Reply | None:
        """A server that does not cut may reject a text, and still answer a shorter one that is too long."""
        words, found = self.prompt.split() or ["a"], None
        fitting, count, rejected = 0, longest + 1, longest + 2  # each word is at least one token
        while count > fitting and not (found and found.tokens > longest):
            if reply := self._reply(" ".join(islice(cycle(words), count)), input_type):
                found, fitting = replace(reply, is_long=True), count
            else:
                rejected = count
            count = (fitting + rejected) // 2
        return found

    def _reply(self, text: str, input_type: str | None = None, dimensions: int | None = None) -> Reply | None:
        texts = (self.prompt, text) if self.takes_pairs else (text,)
        with _unless_refused():
            if self.inputs.is_embedder:
                answer = self.client.vector(self.name, text, input_type=input_type, dimensions=dimensions)
            elif self.takes_pairs:
                answer = self.client.score(self.name, *texts)
            else:
                answer = self.client.probabilities(self.name, text)
            return Reply(texts, input_type, dimensions, *answer)
        return None

    def is_scored(self) -> bool:
        with _unless_refused():
            return bool(self.client.score(self.name, self.prompt, self.prompt))
        return False


@contextlib.contextmanager
def _unless_refused() -> Iterator[None]:
    try:
        yield
    except ServerError as error:
        if error.code != HTTPStatus.BAD_REQUEST:
            raise


def faults(model: Any, replies: list[Reply], is_embedder: bool, noise: float) -> Iterator[str]:
    for reply in replies:
        subject = f"a {'long ' * reply.is_long}{'pair' if len(reply.text) == 2 else 'text'}"
        subject += f" with the input_type '{printable(reply.input_type)}'" if reply.input_type else ""
        subject += " with fewer dimensions" if reply.dimensions else ""
        given = features(model, reply.text, reply.input_type)
        if (tokens := int(given["attention_mask"].sum())) != reply.tokens:
            yield f"The server reads {subject} as {reply.tokens} tokens, and its library as {tokens}."
        elif tokens <= _MOST_COMPUTED:
            output = model(given)
            if is_embedder:
                expected = output["sentence_embedding"][0, : reply.dimensions or model.truncate_dim].tolist()
                sizes = [math.hypot(*each) or 1.0 for each in (reply.values, expected)]
                error = judging.distance([scaled(reply.values)], [scaled(expected)])
                error = max(error, abs(sizes[0] / sizes[1] - 1))
            else:
                error = judging.distance([reply.values], [model.activation_fn(output["scores"])[0].tolist()])
            if not error <= judging.CLEAR * noise:
                yield f"The server's answer to {subject} is not its library's."
