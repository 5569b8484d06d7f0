"""Makes a profile of a folder, for a front end that applies it. `check` runs this without an engine."""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import TYPE_CHECKING

from vllm_lora_compat.adapter import extras
from vllm_lora_compat.adapter.added_tokens import new_tokens, read_added_tokens
from vllm_lora_compat.adapter.extras import differences, documents, swift, text, tokenizer_files
from vllm_lora_compat.adapter.extras.differences import CHAT, TOOL_CHAT, Difference
from vllm_lora_compat.adapter.extras.documents import Documents
from vllm_lora_compat.engine.frontend.folder import processors, store, templates
from vllm_lora_compat.engine.frontend.folder.profile import OWN_CHAT, STRUCTURED, Profile
from vllm_lora_compat.engine.frontend.folder.served import Served
from vllm_lora_compat.engine.frontend.folder.tokenizers import Tokenizers
from vllm_lora_compat.refusal import AdapterRefused, Code, Findings, list_names

if TYPE_CHECKING:
    from vllm_lora_compat.engine.compat.types import TokenizersBackend


class Applying(store.Store):
    def __init__(
        self, served: Served, tokenizers: Tokenizers | None, rows: int, usual_ends: Collection[object]
    ) -> None:
        """`tokenizers` is None for a model with a tokenizer mode of its own."""
        super().__init__(served)
        self.tokenizers, self._rows, self._usual_ends = tokenizers, rows, usual_ends

    def _fill(self, profile: Profile, saved: extras.Extras, files: Documents, findings: Findings) -> None:
        try:
            self._read_tokenizer(profile, saved, files, findings)
        except AdapterRefused as refusal:
            documents.refuse(refusal, findings)
        if self.tokenizers:
            self._read_templates(profile, saved)
        elif self.served.tokenizer is not None and (other := self._other_chats(saved)):
            profile.faults[CHAT] = profile.faults[TOOL_CHAT] = _in_own_mode(other)
        profile.system = saved.swift.system
        served = self.served.tokenizer
        tokenizer = served if profile.tokens.tokenizer is None else profile.tokens.tokenizer
        if self.served.generates:
            named = self._id_of(saved.end_token, tokenizer, files)
            usual = {*self._usual_ends, getattr(served, "eos_token_id", None)}
            profile.end_ids = store.end_ids(saved, named, usual, self._rows, findings)
        processors.read(profile, saved.processors, self.served)

    @staticmethod
    def _id_of(token: str, tokenizer: TokenizersBackend, files: Documents) -> int | None:
        found: int | None = None if tokenizer is None else tokenizer.get_vocab().get(token)
        return read_added_tokens(files.folder, Findings()).get(token) if found is None and token else found

    def _read_tokenizer(
        self, profile: Profile, saved: extras.Extras, files: Documents, findings: Findings
    ) -> None:
        served, rows = self.served.tokenizer, self._rows
        if not self.tokenizers:
            if served is not None and not self.served.is_chosen:
                self._check_is_a_copy(files)
            return
        profile.tokens = self.tokenizers.of(files, saved.swift.tokens)
        if (own := profile.tokens.tokenizer) is None:
            return
        if (last := max((vocabulary := own.get_vocab()).values())) >= rows:
            profile.vocabulary = rows
            if last > max(served.get_vocab().values()):
                findings.warnings.append(
                    "its tokenizer has tokens that its tables lack, so text with one is rejected"
                )
        if spoken := [token for token in profile.tokens.respelt if vocabulary[token] < rows]:
            cause = (
                "vLLM matches structured outputs, strict tool calls and thinking budgets against the served "
                f"tokenizer, which lacks tokens of its tokenizer.json ({list_names(spoken)})"
            )
            remedy = f"Send the request without them. Otherwise: {differences.USE_TOKENIZER}"
            profile.faults[STRUCTURED] = AdapterRefused(Code.VOCABULARY, cause, remedy)

    def _check_is_a_copy(self, files: Documents) -> None:
        """A tokenizer mode of the model's own has no place for another tokenizer."""
        base = self.served.tokenizer_files
        known = read_added_tokens(base.folder, Findings()) | self.served.tokenizer.get_vocab()
        new = new_tokens(read_added_tokens(files.folder, Findings()), known)
        differences.check_vocabulary(files, base, self.served.steps, new, self._rows)
        if file := tokenizer_files.other_steps(files, base, self.served.steps):
            raise _in_own_mode(Difference("tokenizer", file, CHAT, ""))

    def _other_chats(self, saved: extras.Extras) -> Difference | None:
        """For chats that vLLM writes with code."""
        if saved.templates:
            return differences.other_template(saved, self.served.templates)
        faults = templates.swift_faults(saved.swift, self.served.templates, self.served.special_tokens)
        return Difference("template", swift.FILE, CHAT, "") if CHAT in faults else None

    def _read_templates(self, profile: Profile, saved: extras.Extras) -> None:
        if self.served.config.hf_config.model_type == "gpt_oss":  # as vLLM decides it
            other = self._other_chats(saved)
            if other or STRUCTURED in profile.faults or saved.swift.system:
                file = other.file if other else swift.FILE if saved.swift.system else tokenizer_files.FAST
                cause = f"vLLM's server writes this model's chats itself, so {file} cannot be applied to them"
                remedy = "Apply its chat template yourself, and send the text to /v1/completions."
                profile.faults[OWN_CHAT] = AdapterRefused(Code.SIDE_FILE, cause, remedy)
        if not saved.templates:
            if saved.swift.template:
                profile.faults |= templates.swift_faults(
                    saved.swift, self._base_templates, self.served.special_tokens
                )
            return
        if saved.templates == self.served.tokenizer.chat_template or list(saved.templates.values()) in (
            [self.served.tokenizer.chat_template],
            self._base_templates[:1],
        ):
            return
        profile.base_shows = self._base_shows
        for kind, name in ((CHAT, text.DEFAULT_TEMPLATE), (TOOL_CHAT, text.TOOL_TEMPLATE)):
            source = text.template_for(saved.templates, kind == TOOL_CHAT)
            if source.fault:
                profile.faults[kind] = source.fault
            elif (template := templates.checked(source, source.file)).fault:
                profile.faults[kind] = templates.failure(template.fault, source.file)
            else:
                profile.templates[name] = template

    @functools.cached_property
    def _base_templates(self) -> list[str | None]:
        """Without tools, and with them."""
        return [next(iter(self.served.templates), None)] * 2

    @functools.cached_property
    def _base_shows(self) -> set[str]:
        plain, with_tools = (
            templates.checked(each).shows if each else set() for each in self._base_templates
        )
        return (plain - {templates.TOOLS}) | (with_tools & {templates.TOOLS})


def _in_own_mode(other: Difference) -> AdapterRefused:
    cause = f"the {other.what} in {other.file} is not the base model's, which has a tokenizer mode of its own"
    return AdapterRefused(Code.SIDE_FILE, cause, "Restart with --tokenizer-mode hf.")
