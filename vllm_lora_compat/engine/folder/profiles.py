"""A front end's profiles. Each is read before the workers load the adapter, and kept if they accept it."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from vllm_lora_compat.adapter import extras
from vllm_lora_compat.adapter.extras import text
from vllm_lora_compat.adapter.extras.documents import Documents
from vllm_lora_compat.engine.compat import folder_symbols
from vllm_lora_compat.engine.compat.package import logger
from vllm_lora_compat.engine.folder import pooling_profile, processors, templates
from vllm_lora_compat.engine.folder.profile import BASE, Profile
from vllm_lora_compat.engine.folder.tokenizers import Tokenizers
from vllm_lora_compat.engine.patching.journal import Journal
from vllm_lora_compat.engine.shared import reading
from vllm_lora_compat.engine.shared.deployment import deployment_of
from vllm_lora_compat.engine.shared.process import this_process
from vllm_lora_compat.refusal import AdapterRefused, Code, Findings, printable

if TYPE_CHECKING:
    from vllm_lora_compat.engine.compat.types import InputProcessor, LoRARequest

ATTRIBUTE = "lora_compat"  # on the renderer, which every part of a front end holds
_MOST_ENDS = 64  # half of the stop tokens that vLLM takes for a request


def profiles_of(owner: object) -> Profiles | None:
    """None where only the weights are served."""
    return getattr(getattr(owner, "renderer", None), ATTRIBUTE, None)


class Profiles:
    def __init__(self, processor: InputProcessor) -> None:
        assert processor.lora_config is not None
        self.journal, self._config = Journal(), processor.vllm_config
        self._renderer: Any = processor.renderer
        self._deployment = deployment_of(processor.lora_config)
        self._by_id: dict[int, Profile] = {}
        ends = processor.generation_config_fields.get("eos_token_id")
        self._served_ends = set(ends if isinstance(ends, list) else [ends])
        has_jinja = (
            folder_symbols.HF_RENDERER.is_class_of(self._renderer) and self._renderer.tokenizer is not None
        )
        self.tokenizers = Tokenizers(self._renderer) if has_jinja else None
        self._served_tokenizer: Any = self._renderer.tokenizer

    def find(self, request: LoRARequest | None) -> Profile:
        """Raises a refusal."""
        if request is None:
            return BASE
        return self._settled(request) or self._read(request) or self._by_id.get(request.lora_int_id, BASE)

    async def find_async(self, request: LoRARequest | None) -> Profile:
        return (self._settled(request) if request else BASE) or await asyncio.to_thread(self.find, request)

    def keep(self, request: LoRARequest, profile: Profile, is_new: bool) -> Profile:
        """It follows the weights, which the workers keep for an id in use whichever folder is named."""
        if is_new or request.lora_int_id not in self._by_id:
            self._by_id[request.lora_int_id] = profile
            self._log(request, profile)
        return self._by_id[request.lora_int_id]

    def is_in_doubt(self, request: LoRARequest) -> bool:
        """Its id has another folder's weights, which the workers may or may not still hold."""
        return request.lora_int_id in self._by_id and not (self._settled(request) or request.load_inplace)

    def keep_only(self, lora_ids: Collection[int]) -> None:
        self._by_id = {lora_id: self._by_id[lora_id] for lora_id in lora_ids if lora_id in self._by_id}

    def _log(self, request: LoRARequest, profile: Profile) -> None:
        name = printable(request.lora_name)
        if summary := profile.summary():
            logger.info("Adapter '%s' brings its own %s.", name, summary)
        if profile is BASE and not reading.is_in_memory(request):
            logger.warning(
                "Adapter '%s': the front end cannot see its folder, so only its weights apply.", name
            )
        while profile.unlogged_warnings:
            logger.warning("Adapter '%s': %s", name, profile.unlogged_warnings.pop(0))

    def _settled(self, request: LoRARequest) -> Profile | None:
        is_settled = this_process.verdicts_of(self._deployment).settled(request)
        return self._by_id.get(request.lora_int_id) if is_settled else None

    def _read(self, request: LoRARequest) -> Profile | None:
        if reading.is_in_memory(request):
            return BASE
        try:
            folder = reading.folder_of(request.lora_name, reading.path_of(request))
        except AdapterRefused:
            return None  # the workers say why, unless they still hold it
        findings, profile = Findings(), Profile(printable(request.lora_name))
        try:
            saved = extras.read_extras(folder, findings)
            documents = Documents(folder, Findings())
            self._read_text(profile, saved, documents, findings)
            if self._config.model_config.runner_type == "pooling":
                profile.pooling = pooling_profile.read(
                    saved, documents, profile.tokens, self._config, self._renderer, findings
                )
            profile.image_arguments = processors.image_arguments(self._renderer, saved.processors, findings)
        except AdapterRefused as refusal:
            raise refusal.of(request.lora_name) from None
        except OSError as error:
            cause = f"its folder cannot be read ({printable(error)})"
            raise AdapterRefused(Code.BAD_FILE, cause, "Load it again.", request.lora_name) from None
        profile.unlogged_warnings = findings.warnings
        return profile

    def _read_text(
        self, profile: Profile, saved: extras.Extras, documents: Documents, findings: Findings
    ) -> None:
        served, warnings = self._served_tokenizer, findings.warnings
        if self.tokenizers:
            profile.tokens = self.tokenizers.of(documents, saved.swift.tokens)
            warnings += filter(None, [profile.tokens.warning])
            self._read_templates(profile, saved, findings)
        elif served is not None and (saved.templates or saved.swift.tokens):
            warnings.append(
                "its chat template and tokenizer are not applied, as this model has a tokenizer mode of its "
                "own. Restart with --tokenizer-mode hf."
            )
        if saved.swift.template:
            warnings.append(
                f"ms-swift trained it with its template '{printable(saved.swift.template)}', which cannot be "
                "applied. If that differs from the model's, save it in the folder as chat_template.jinja."
            )
        profile.system = saved.swift.system
        tokenizer = served if profile.tokens.tokenizer is None else profile.tokens.tokenizer
        if profile.tokens.tokenizer is not None and tokenizer.max_token_id >= self._deployment.vocabulary:
            profile.vocabulary = self._deployment.vocabulary
            if tokenizer.max_token_id > served.max_token_id:
                warnings.append("its tokenizer has tokens that its tables lack, so text with one is rejected")
        named = tokenizer.get_vocab().get(saved.end_token) if tokenizer is not None else None
        ends = {*saved.end_ids, *([] if named is None else [named])}
        ends -= {*self._served_ends, getattr(served, "eos_token_id", None)}
        # The sampler indexes logits by these.
        profile.end_ids = tuple(end for end in ends if 0 <= end < self._deployment.vocabulary)
        if len(profile.end_ids) > _MOST_ENDS:
            cause = f"it names {len(profile.end_ids)} end tokens, and the limit is {_MOST_ENDS}"
            raise AdapterRefused(Code.SIDE_FILE, cause, "Shorten eos_token_id in its generation_config.json.")
        is_unknown = saved.end_token and tokenizer is not None and named is None
        if is_unknown or len(profile.end_ids) < len(ends):
            warnings.append("its end token is not in the model's vocabulary, so it cannot stop an answer")

    def _read_templates(self, profile: Profile, saved: extras.Extras, findings: Findings) -> None:
        if not saved.templates or saved.templates == self._served_tokenizer.chat_template:
            return
        if list(saved.templates.values()) in (
            [self._served_tokenizer.chat_template],
            self._base_templates[:1],
        ):
            return
        if self._config.model_config.hf_config.model_type == "gpt_oss":  # as vLLM decides it
            findings.warnings.append(
                "its chat template is not applied: vLLM writes this model's chats itself"
            )
            return
        profile.templates = {name: templates.checked(source) for name, source in saved.templates.items()}
        profile.base_shows = self._base_shows
        if text.DEFAULT_TEMPLATE not in profile.templates:
            findings.warnings.append("none of its chat templates is the default, so the base model's is used")
        for fault in {each.fault for each in profile.templates.values() if each.fault}:
            findings.warnings.append(f"its chat template cannot be used, so chat requests will fail: {fault}")

    @functools.cached_property
    def _base_templates(self) -> list[str | None]:
        """Without tools, and with them."""
        resolve, config = folder_symbols.RESOLVE_TEMPLATE.get(), self._config.model_config
        return [
            resolve(self._served_tokenizer, None, tools, model_config=config) for tools in (None, [object])
        ]

    @functools.cached_property
    def _base_shows(self) -> set[str]:
        plain, with_tools = (
            templates.checked(each).shows if each else set() for each in self._base_templates
        )
        return (plain - {templates.TOOLS}) | (with_tools & {templates.TOOLS})
