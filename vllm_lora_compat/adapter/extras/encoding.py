"""Turns a text, or a pair of texts, into the tokens that sentence-transformers gives the model."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from vllm_lora_compat.adapter import limits
from vllm_lora_compat.adapter.extras.inputs import DOCUMENT, QUERY, Inputs, Unanswerable
from vllm_lora_compat.adapter.extras.settings_file import unserved
from vllm_lora_compat.adapter.extras.text import DEFAULT_TEMPLATE
from vllm_lora_compat.refusal import printable

Message = dict[str, object]
Render = Callable[[list[Message], Mapping[str, object]], str]
_MOST_ADDED_TOKENS = 10_000  # each is looked for in every text that is lowered
_FILLERS = ("0", "1 2 3 4")  # the library finds a template's last tokens by what these two have in common
_SIGNS_OF_PARTS = ("content[0]", ".type", "'type'", '"type"', "message.content[")


@dataclass(frozen=True)
class Cut:
    longest: int = 0  # 0 for no limit
    is_left: bool = False


@dataclass(frozen=True)
class Tokens:
    ids: list[int]
    types: list[int]  # empty if the tokenizer gives none
    prompt_length: int = 0


def template_of(inputs: Inputs, templates: Mapping[str, str]) -> str:
    """The source of the one that texts go through, or ""."""
    if inputs.messages is None:
        return ""
    name = inputs.messages.template
    file = (
        "chat_template.jinja" if name in ("", DEFAULT_TEMPLATE) else f"additional_chat_templates/{name}.jinja"
    )
    if not (source := templates.get(name or DEFAULT_TEMPLATE) or (name if "{" in name else "")):
        raise unserved(
            inputs.file, f"needs the chat template in {printable(file)}, which is missing or damaged"
        )
    return source


@dataclass
class Encoder:
    inputs: Inputs
    tokenizer: Any
    template: str
    render: Render  # with that template
    has_processor: bool = False  # a multimodal model's adds special tokens to a chat that lacks them
    counts_prompt: bool = False
    _kept: list[str] = field(default_factory=list, init=False)
    _unsure: list[str] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        if self.inputs.lowers:
            added = self.tokenizer.added_tokens_decoder.values()
            limits.check("with do_lower_case, the number of added tokens", len(added), _MOST_ADDED_TOKENS)
            self._kept = [each.content for each in added if each.content and not each.normalized]
            cased = (
                each.content for each in added if each.normalized and each.content != _lower(each.content)
            )
            self._unsure = [*self._kept, *map(_lower, cased)]

    def encode(
        self, texts: Sequence[str], prompt: str, task: str, cut: Cut, variables: Mapping[str, object]
    ) -> Tokens:
        """`texts` has one text, or a query and a document. `variables` are the request's."""
        if self.inputs.messages:
            return self._as_chat(texts, prompt, cut, {**self.variables(task), **variables})
        adds = self.inputs.adds_special_tokens
        tokens = self._tokens([prompt + texts[0], *texts[1:]], adds, cut)
        if not (prompt and self.counts_prompt):
            return tokens
        alone = self._tokens([prompt], adds, Cut(len(tokens.ids) + 1)).ids
        length = len(alone) - sum(last in self.tokenizer.all_special_ids for last in alone[-1:])
        if length >= len(tokens.ids):
            raise Unanswerable(
                "it leaves its prompt out of the pooling, and this text has no token after that"
            )
        return replace(tokens, prompt_length=length)

    def variables(self, task: str) -> dict[str, object]:
        return ({"task": task} if task else {}) | (
            self.inputs.messages.variables if self.inputs.messages else {}
        )

    def message(self, role: str, text: str) -> Message:
        has_parts = self.inputs.messages and self.inputs.messages.has_parts
        if has_parts is None:
            has_parts = any(sign in self.template for sign in _SIGNS_OF_PARTS)
        return {"role": role, "content": [{"type": "text", "text": text}] if has_parts else text}

    def _as_chat(
        self, texts: Sequence[str], prompt: str, cut: Cut, variables: Mapping[str, object]
    ) -> Tokens:
        def rendered(contents: Sequence[str]) -> str:
            roles = ("user",) if len(contents) == 1 else (QUERY, DOCUMENT)
            system = [self.message("system", prompt)] if prompt else []
            return self.render([*system, *map(self.message, roles, contents)], variables)

        def tokenized(text: str, cut: Cut) -> Tokens:
            start = self.tokenizer.bos_token if self.has_processor else None
            return self._tokens([text], self.has_processor and not (start and text.startswith(start)), cut)

        whole = rendered(texts)
        if len(texts) == 2 and not all(text in whole for text in texts):  # it may have trimmed them
            changed = (["0" + texts[0], texts[1]], [texts[0], "0" + texts[1]])
            if whole in map(rendered, changed):
                raise Unanswerable("its chat template does not show the roles 'query' and 'document'")
        tokens = tokenized(whole, cut)
        assert self.inputs.messages is not None
        if self.inputs.messages.restores_suffix and 0 < cut.longest <= len(tokens.ids):
            first, second = (tokenized(rendered([each] * len(texts)), Cut()).ids for each in _FILLERS)
            pairs = enumerate(zip(reversed(first), reversed(second), strict=False))
            if shared := min(next((index for index, (a, b) in pairs if a != b), 0), len(tokens.ids)):
                return replace(tokens, ids=tokens.ids[:-shared] + first[-shared:])
        return tokens

    def _tokens(self, texts: Sequence[str], adds_special_tokens: bool, cut: Cut) -> Tokens:
        """The tokenizer is shared and cuts on the right, so cutting on the left is done here."""
        texts = [self._lowered(text) for text in texts] if self.inputs.lowers else texts
        is_cut = cut.longest and not cut.is_left
        options: dict[str, object] = {
            "add_special_tokens": adds_special_tokens,
            "truncation": (self.inputs.truncation or True) if is_cut else False,
            "max_length": cut.longest if is_cut else None,
            "return_token_type_ids": self.inputs.has_token_types,
            "return_special_tokens_mask": cut.is_left,
        }
        try:
            encoded = self.tokenizer(*texts, **options)
            if len(texts) == 2 and not texts[1]:  # only in a batch does an empty document still make a pair
                encoded = {key: rows[0] for key, rows in self.tokenizer([tuple(texts)], **options).items()}
        except Exception as error:  # tokenizers raises the bare class, as for a cut that cannot be made
            raise Unanswerable(f"its tokenizer failed on this text ({printable(error)})") from None
        ids, types = encoded["input_ids"], encoded.get("token_type_ids", [])
        if not (cut.is_left and 0 < cut.longest < len(ids)):
            return Tokens(list(ids), list(types))
        if len(texts) == 2:
            raise Unanswerable(f"a pair cannot be cut on the left. Keep it within {cut.longest} tokens")
        own = [index for index, is_added in enumerate(encoded["special_tokens_mask"]) if not is_added]
        dropped = set(own[: len(ids) - cut.longest])
        ids, types = ([x for index, x in enumerate(row) if index not in dropped] for row in (ids, types))
        return Tokens(ids, types)

    def _lowered(self, text: str) -> str:
        """The library lowers in the tokenizer's normaliser, which never sees a token such as [SEP]."""
        found = sorted((token for token in self._kept if token in text), key=len, reverse=True)
        pieces = re.split(f"({'|'.join(map(re.escape, found))})", text) if found else [text]
        pieces[::2] = map(_lower, pieces[::2])
        plain = "\0".join(pieces[::2])
        if token := next((token for token in self._unsure if token in plain), ""):
            cause = f"with do_lower_case in {self.inputs.file}, a part of this text could be read"
            raise Unanswerable(f"{cause} as the added token {printable(token)}. Leave that part out")
        return "".join(pieces)


def _lower(text: str) -> str:
    """Python has a rule for a sigma at the end of a word, and the normaliser has none."""
    return text.replace("\N{GREEK CAPITAL LETTER SIGMA}", "\N{GREEK SMALL LETTER SIGMA}").lower()
