"""Adapters' own tokenizers. Equal ones are one object, which may be the served one."""

from __future__ import annotations

import functools
import hashlib
import importlib
import json
import threading
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from vllm_lora_compat.adapter.added_tokens import read_added_tokens
from vllm_lora_compat.adapter.extras import text
from vllm_lora_compat.adapter.extras.documents import Documents
from vllm_lora_compat.engine.compat import folder_symbols, package
from vllm_lora_compat.refusal import AdapterRefused, Code, Findings, list_names, printable

_RECENT = 16  # copies of the served tokenizer that are remembered after their adapters have gone


@dataclass(eq=False)
class Found:
    tokenizer: Any = None  # None for the served one
    warning: str = ""


class Tokenizers:
    def __init__(self, renderer: Any) -> None:
        self._renderer, self.served, self._config = renderer, renderer.tokenizer, renderer.model_config
        self._found: WeakValueDictionary[Hashable, Found] = WeakValueDictionary()
        self._recent: list[Found] = []
        self._lock = threading.Lock()

    def of(self, documents: Documents, swift_tokens: tuple[str, ...]) -> Found:
        """Whoever uses the result holds on to it, which keeps it shared."""
        if (key := (text.tokenizer_digest(documents), swift_tokens)) == ("", ()):
            return Found()
        if found := self._found.get(key):
            return found
        with self._lock:  # a second adapter with this tokenizer waits for the first's
            found = self._found.get(key) or self._found.setdefault(key, self._load(documents, swift_tokens))
            if found.tokenizer is None:
                self._recent = [found, *self._recent[:_RECENT]]
            return found

    def _load(self, documents: Documents, swift_tokens: tuple[str, ...]) -> Found:
        vocabulary = self.served.get_vocab()
        saved = read_added_tokens(documents.folder, Findings())
        new = {token: index for token, index in saved.items() if vocabulary.get(token) != index}
        own, warning = None, ""
        is_chosen = self._config.tokenizer != self._config.model  # --tokenizer wins, if it has the tokens
        if text.tokenizer_digest(documents) and (new or not is_chosen):
            try:
                own = self._read(documents)
            except Exception as error:  # transformers and tokenizers raise all kinds
                warning = f"its tokenizer cannot be loaded ({printable(error)}), so the served one is used"
        if own is None and (new or swift_tokens):
            own = self._with_tokens(new)
        if own is not None:
            # ms-swift adds them as special tokens, but leaves them in its answers.
            own.add_tokens([_added_token(each) for each in swift_tokens if each not in own.get_vocab()])
        return Found(None if own is None or self._is_served(own) else self._prepared(own), warning)

    def _read(self, documents: Documents) -> Any:
        if not documents.fields(text.TOKENIZER_CONFIG):
            raise ValueError(f"there is no sound {text.TOKENIZER_CONFIG}")
        own = self._like_served(documents.folder, trust_remote_code=False, local_files_only=True)
        if len(own) < len(self.served) // 2:  # transformers makes an empty one where a file is missing
            raise ValueError(f"it has only {len(own)} tokens")
        return own

    def _with_tokens(self, new: Mapping[str, int]) -> Any:
        config = self._config
        own = self._like_served(
            config.tokenizer, revision=config.tokenizer_revision, trust_remote_code=config.trust_remote_code
        )
        own.add_tokens([_added_token(token) for token in sorted(new, key=new.__getitem__)])
        if not new.items() <= own.get_vocab().items():
            cause = f"its tokenizer cannot be loaded, and is needed for {list_names(new)}"
            raise AdapterRefused(Code.VOCABULARY, cause, "Save the tokenizer into its folder again.")
        return own

    def _like_served(self, source: object, **options: object) -> Any:
        """transformers and vLLM correct a tokenizer's class by the model, which a folder does not name."""
        library: Any = importlib.import_module("transformers")
        own_classes = (
            each for each in type(self.served).__mro__ if not each.__module__.startswith(package.NAME)
        )
        if next(own_classes).__name__ == "TokenizersBackend":
            return library.TokenizersBackend.from_pretrained(source, **options)
        return library.AutoTokenizer.from_pretrained(source, config=self._config.hf_config, **options)

    def _is_served(self, own: Any) -> bool:
        """The engine may have added tokens of its own to the served one."""
        added, theirs = own.added_tokens_decoder, self.served.added_tokens_decoder
        if any(repr(token) != repr(theirs.get(index)) for index, token in added.items()):
            return False
        return _behaviour(own) == self._served_behaviour

    @functools.cached_property
    def _served_behaviour(self) -> str:
        return _behaviour(self.served)

    def _prepared(self, own: Any) -> Any:
        """As the engine prepares the served one. It finds templates by the name."""
        own.name_or_path, own.chat_template = self.served.name_or_path, self.served.chat_template
        own.truncation_side = self.served.truncation_side
        if prepare := folder_symbols.PREPARE_TOKENIZER.of(self._renderer):
            prepare(own)
        return folder_symbols.POOL_TOKENIZER.get()(folder_symbols.CACHE_TOKENIZER.get()(own))


def _behaviour(tokenizer: Any) -> str:
    """Padding and truncation are whatever the trainer's last call left behind."""
    parts: dict[str, object] = {"vocabulary": tokenizer.get_vocab()} if not tokenizer.is_fast else {}
    if tokenizer.is_fast:
        parts = json.loads(tokenizer.backend_tokenizer.to_str())
    parts |= dict.fromkeys(("padding", "truncation", "added_tokens"))
    parts |= {name: getattr(tokenizer, name) for name in ("bos_token", "eos_token", "split_special_tokens")}
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def _added_token(content: str) -> object:
    return importlib.import_module("transformers").AddedToken(content, normalized=False, special=False)
