"""Holds a server's chat against the folder's own template, tokenizer and end token."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING

import transformers

from vllm_lora_compat.adapter.extras import POOLING, Extras, swift, text
from vllm_lora_compat.adapter.readers import find
from vllm_lora_compat.cli.client import Client, ServerError
from vllm_lora_compat.refusal import AdapterRefused, printable

if TYPE_CHECKING:
    from transformers import SentencePieceBackend, TokenizersBackend

    Tokenizer = TokenizersBackend | SentencePieceBackend

_MOST_TOKENS = 8  # of the added ones


def tokenizer_of(folder: Path, saved: Extras, base: str, trust_remote_code: bool) -> Tokenizer:
    """As the trainer's library loads it. No code of the folder's is run."""
    if find(folder, text.VOCABULARY_FILES) and (folder / text.TOKENIZER_CONFIG).is_file():
        config = transformers.AutoConfig.from_pretrained(base, trust_remote_code=trust_remote_code)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(base, trust_remote_code=trust_remote_code)
    tokenizer.add_tokens(list(saved.swift.tokens), special_tokens=True)
    return tokenizer


def faults(client: Client, model: str, tokenizer: Tokenizer, saved: Extras, prompt: str) -> Iterator[str]:
    yield from (f"A file of the adapter's is damaged: {each.cause}." for each in _damage(saved))
    newest = sorted(tokenizer.get_added_vocab().items(), key=lambda entry: entry[1])[-_MOST_TOKENS:]
    words = " ".join([prompt, *(token for token, _ in newest)])
    try:
        if _ids(client, model, prompt=words) != tokenizer.encode(words):
            yield "The server splits text into other tokens than the adapter's tokenizer does."
    except ServerError as error:
        yield f"The server does not say how it splits this adapter's text: {error}"
    own = text.template_for(saved.templates, has_tools=False) if saved.templates else None
    if own is not None and own.fault:
        yield f"The adapter's chat template cannot be used: {own.fault.cause}."
    elif own or saved.swift.system or saved.swift.template:
        yield from _chat_faults(client, model, tokenizer, own, saved, prompt)
    named = tokenizer.get_vocab().get(saved.end_token)
    ends = {end for end in (*saved.end_ids, named) if end is not None}
    if missed := sorted(end for end in ends if _goes_on_after(client, model, end)):
        yield f"The server does not stop at the adapter's end token ({', '.join(map(str, missed))})."


def _damage(saved: Extras) -> list[AdapterRefused]:
    return list({fault.cause: fault for kind, fault in saved.faults.items() if kind != POOLING}.values())


def _chat_faults(
    client: Client, model: str, tokenizer: Tokenizer, template: str | None, saved: Extras, prompt: str
) -> Iterator[str]:
    """Without a template of the folder's own, it is the tokenizer's."""
    system = saved.swift.system
    turns = [("system", system)] * bool(system) + [("user", prompt), ("assistant", "Yes."), ("user", "Why?")]
    messages = [{"role": role, "content": content} for role, content in turns]
    try:
        render = functools.partial(
            tokenizer.apply_chat_template,
            chat_template=template,
            add_generation_prompt=True,
            return_dict=False,
        )
        expected = render(messages, tokenize=True)
        probe = template or str(render(swift.PROBE, tokenize=False))
    except Exception as error:  # a template raises what it likes
        yield f"The adapter's chat template fails in transformers too: {printable(error)}"
        return
    trained, special = saved.swift, tokenizer.special_tokens_map
    is_like = trained.has_turns_of(probe, special) and trained.has_opening_of(probe, special)
    if trained.template and not (template or is_like):
        yield f"The server cannot chat as it was trained: {trained.refusal().cause}."
    try:
        if _ids(client, model, messages=messages[bool(system) :]) != expected:
            yield "The server turns a chat into other tokens than the adapter's template does."
    except ServerError as error:
        yield f"The server rejects a chat for this adapter: {error}"


def _ids(client: Client, model: str, **given: object) -> list[int]:
    try:
        return list(client.call("/tokenize", model=model, **given)["tokens"])
    except ServerError as error:
        if error.code != HTTPStatus.NOT_FOUND:
            raise
    route = (
        "/v1/chat/completions" if "messages" in given else "/v1/completions"
    )  # a gateway may have only these
    reply = client.call(route, model=model, max_tokens=1, return_token_ids=True, **given)
    return list(reply.get("prompt_token_ids") or reply["choices"][0].get("prompt_token_ids") or ())


def _goes_on_after(client: Client, model: str, end: object) -> bool:
    forced = {"max_tokens": 3, "temperature": 0, "logit_bias": {str(end): 100}}
    try:
        reply = client.call("/v1/completions", model=model, prompt=[0], **forced)
    except ServerError:
        return False  # it cannot be made to say that token, so this tells nothing
    return bool(reply["choices"][0]["finish_reason"] == "length")
