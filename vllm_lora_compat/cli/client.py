"""Asks an OpenAI-compatible server for the numbers that are compared.

Log-probabilities are compared by rank, not by token: old servers name tokens only by their text.
"""

from __future__ import annotations

import json
import math
import os
import urllib.error
import urllib.request
from typing import TYPE_CHECKING, Any

from vllm_lora_compat.cli.report import PROBLEM, Stop

if TYPE_CHECKING:
    from vllm_lora_compat.adapter.readers import JsonObject

API_KEY = "VLLM_API_KEY"
TOP = 5
_GREEDY = {"max_tokens": 1, "temperature": 0, "repetition_penalty": 1}
_SECONDS = 300


class ServerError(Stop):
    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message, PROBLEM)
        self.code = code


class Client:
    def __init__(self, url: str) -> None:
        if not url.startswith(("http://", "https://")):
            raise Stop(f"--url must begin with http:// or https://, but is {url}.")
        self.url = url.rstrip("/").removesuffix("/v1")

    def call(self, route: str, **body: object) -> Any:
        data = json.dumps(body).encode() if body else None
        request = urllib.request.Request(self.url + route, data, {"Content-Type": "application/json"})
        if key := os.environ.get(API_KEY):
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        try:
            with urllib.request.urlopen(request, timeout=_SECONDS) as reply:
                return json.load(reply)
        except urllib.error.HTTPError as error:
            advice = f" Set {API_KEY}." if error.code == 401 else ""
            detail = error.read(600).decode(errors="replace")
            raise ServerError(
                f"{self.url}{route} answered {error.code}: {detail.rstrip('.') or error.reason}.{advice}",
                error.code,
            ) from None
        except (OSError, ValueError) as error:
            raise ServerError(f"{self.url}{route} gave no usable answer: {error}") from None

    def models(self) -> dict[str, JsonObject]:
        try:
            return {card["id"]: card for card in self.call("/v1/models")["data"]}
        except (LookupError, TypeError):
            raise ServerError(f"{self.url}/v1/models does not answer as vLLM does.") from None

    def base_name(self, model: str) -> str:
        cards = self.models()
        base = cards.get(model, {}).get("parent") or next(iter(cards))
        if model == base:
            raise Stop(f"{model} is the server's base model. Give an adapter's name: {', '.join(cards)}.")
        return str(base if base in cards else next(iter(cards)))

    def top_tokens(self, model: str, tokens: list[int], count: int) -> dict[str, float]:
        """By their text, or as `token_id:N` if the server is set so."""
        reply = self.call("/v1/completions", model=model, prompt=tokens, logprobs=count, **_GREEDY)
        steps = reply["choices"][0]["logprobs"]["top_logprobs"]
        return {token: _number(value) for token, value in steps[0].items()} if steps else {}

    def next_token(self, model: str, tokens: list[int], count: int = TOP) -> list[float]:
        """Empty if two of the tokens have the same text, since the server then reports only one."""
        values = sorted(self.top_tokens(model, tokens, count).values(), reverse=True)
        return values if len(values) == count else []

    def about_image(self, model: str, question: str, image_url: str) -> list[float]:
        return self._about(model, question, {"type": "image_url", "image_url": {"url": image_url}})

    def about_sound(self, model: str, question: str, audio_url: str) -> list[float]:
        return self._about(model, question, {"type": "audio_url", "audio_url": {"url": audio_url}})

    def _about(self, model: str, question: str, medium: dict[str, object]) -> list[float]:
        messages = [{"role": "user", "content": [medium, {"type": "text", "text": question}]}]
        reply = self.call(
            "/v1/chat/completions", model=model, messages=messages, logprobs=True, top_logprobs=TOP, **_GREEDY
        )
        steps = reply["choices"][0]["logprobs"]["content"]
        values = [_number(top["logprob"]) for top in steps[0]["top_logprobs"]] if steps else []
        return sorted(values, reverse=True)[:TOP]

    def probabilities(self, model: str, text: str) -> tuple[list[float], int]:
        """Or what another activation gives. This and the next two also return the number of tokens."""
        reply = self.call("/classify", model=model, input=text)
        return list(map(_number, reply["data"][0]["probs"])), reply["usage"]["prompt_tokens"]

    def score(self, model: str, query: str, document: str) -> tuple[list[float], int]:
        reply = self.call("/score", model=model, text_1=query, text_2=document)
        return [_number(reply["data"][0]["score"])], reply["usage"]["prompt_tokens"]

    def vector(self, model: str, text: str, **options: object) -> tuple[list[float], int]:
        named = {name: value for name, value in options.items() if value}
        reply = self.call("/v1/embeddings", model=model, input=text, **named)
        return list(map(_number, reply["data"][0]["embedding"])), reply["usage"]["prompt_tokens"]

    def label(self, model: str, text: str) -> tuple[int, str | None]:
        """The index of the highest score, and the server's name for it."""
        item = self.call("/classify", model=model, input=text)["data"][0]
        scores = list(map(_number, item["probs"]))
        return max(range(len(scores)), key=scores.__getitem__), item.get("label")


def scaled(vector: list[float]) -> list[float]:
    """So that each number is about one, like a log-probability's differences."""
    size = math.sqrt(sum(value**2 for value in vector) / len(vector)) or 1.0
    return [value / size for value in vector]


def _number(value: float | None) -> float:
    """JSON has no NaN, so some releases send null."""
    return math.nan if value is None else value
