"""Holds a server's chat against the folder's own template, tokenizer and end token."""

from collections.abc import Iterator
from http import HTTPStatus
from pathlib import Path
from typing import Any

import transformers

from vllm_lora_compat.adapter.extras import Extras, text
from vllm_lora_compat.adapter.readers import find
from vllm_lora_compat.cli.verify.client import Client, ServerError
from vllm_lora_compat.refusal import printable

_MOST_TOKENS = 8  # of the added ones


def tokenizer_of(folder: Path, saved: Extras, base: str, trust_remote_code: bool) -> Any:
    """As the trainer's library loads it. No code of the folder's is run."""
    if find(folder, text.VOCABULARY_FILES) and (folder / text.TOKENIZER_CONFIG).is_file():
        config = transformers.AutoConfig.from_pretrained(base, trust_remote_code=trust_remote_code)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(base, trust_remote_code=trust_remote_code)
    tokenizer.add_tokens(list(saved.swift.tokens), special_tokens=True)
    return tokenizer


def faults(client: Client, model: str, tokenizer: Any, saved: Extras, prompt: str) -> Iterator[str]:
    newest = sorted(tokenizer.get_added_vocab().items(), key=lambda entry: entry[1])[-_MOST_TOKENS:]
    words = " ".join([prompt, *(token for token, _ in newest)])
    if _ids(client, model, prompt=words) not in (None, tokenizer.encode(words)):
        yield "The server splits text into other tokens than the adapter's tokenizer does."
    if template := saved.templates.get(text.DEFAULT_TEMPLATE):
        yield from _chat_faults(client, model, tokenizer, template, saved.swift.system, prompt)
    ends = {*saved.end_ids, tokenizer.get_vocab().get(saved.end_token)} - {None}
    if missed := sorted(end for end in ends if _goes_on_after(client, model, end)):
        yield f"The server does not stop at the adapter's end token ({', '.join(map(str, missed))})."


def _chat_faults(
    client: Client, model: str, tokenizer: Any, template: str, system: str, prompt: str
) -> Iterator[str]:
    turns = [("system", system)] * bool(system) + [("user", prompt), ("assistant", "Yes."), ("user", "Why?")]
    messages = [{"role": role, "content": content} for role, content in turns]
    try:
        expected = tokenizer.apply_chat_template(
            messages, chat_template=template, add_generation_prompt=True, tokenize=True, return_dict=False
        )
    except Exception as error:  # a template raises what it likes
        yield f"The adapter's chat template fails in transformers too: {printable(error)}"
        return
    try:
        if _ids(client, model, messages=messages[bool(system) :]) not in (None, expected):
            yield "The server turns a chat into other tokens than the adapter's template does."
    except ServerError as error:
        yield f"The server rejects a chat for this adapter: {error}"


def _ids(client: Client, model: str, **given: object) -> list[int] | None:
    """None from a server without that route."""
    try:
        return list(client.call("/tokenize", model=model, **given)["tokens"])
    except ServerError as error:
        if error.code != HTTPStatus.NOT_FOUND:
            raise
        return None


def _goes_on_after(client: Client, model: str, end: object) -> bool:
    forced = {"max_tokens": 3, "temperature": 0, "logit_bias": {str(end): 100}}
    try:
        reply = client.call("/v1/completions", model=model, prompt=[0], **forced)
    except ServerError:
        return False  # it cannot be made to say that token, so this tells nothing
    return bool(reply["choices"][0]["finish_reason"] == "length")
