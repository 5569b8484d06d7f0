"""The settings with which sentence-transformers turns a text, or a pair of texts, into tokens."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from vllm_lora_compat.adapter import limits
from vllm_lora_compat.adapter.extras.settings_file import SettingsFile, malformed, unserved
from vllm_lora_compat.refusal import list_names, printable

QUERY, DOCUMENT = "query", "document"
MEDIA = ("image", "video", "audio")
GENERATING = ("text-generation", "any-to-any")  # a CrossEncoder then scores by some tokens' logits
_MODELS = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
_COHERE_NAMES = {"search_query": QUERY, "search_document": DOCUMENT}
_NO_LIMIT = 10**20  # transformers saves 1e30 for a tokenizer that has none
_OLD_NAMES = {
    "model_args": "model_kwargs",
    "tokenizer_args": "processor_kwargs",
    "config_args": "config_kwargs",
}
_READ = (
    *("transformer_task", "modality_config", "module_output_name", "processing_kwargs", "do_lower_case"),
    *("max_seq_length", "query_length", "document_length", *_OLD_NAMES, *_OLD_NAMES.values()),
)
# These choose where files come from, or a kernel or a precision, which the server's flags decide.
_NO_EFFECT = (
    *("unpad_inputs", "backend", "cache_dir", "trust_remote_code", "revision", "token", "local_files_only"),
    *("subfolder", "dtype", "torch_dtype", "attn_implementation", "device_map", "use_cache", "use_fast"),
)
_SIZES = ("padding", "truncation", "max_length", "return_tensors")
_TEXT_OPTIONS = (
    *(*_SIZES, "add_special_tokens", "return_token_type_ids", "padding_side", "pad_to_multiple_of"),
    *("logits_to_keep", "verbose"),
)
# Arguments of apply_chat_template that are no variable of the template.
NOT_VARIABLES = (
    *("self", "conversation", "conversations", "messages", "template", "tools", "tokenize", "return_dict"),
    *("return_assistant_tokens_mask", "tokenizer_kwargs", "processor_kwargs", "common_kwargs"),
)
_STRATEGIES = ("longest_first", "only_first", "only_second")
_OUTPUTS = {
    "feature-extraction": ("last_hidden_state", "token_embeddings"),
    "sequence-classification": ("logits", "scores"),
    **dict.fromkeys(GENERATING, ("logits", "causal_logits")),
}


class Unanswerable(ValueError):
    """This request cannot get the library's answer. The adapter's other requests can."""


@dataclass(frozen=True)
class Messages:
    """How a text goes through the chat template."""

    has_parts: bool | None  # whether a content is a list; None where the template decides
    template: str  # the name of one, or its source; "" for the default
    variables: dict[str, object]
    restores_suffix: bool


@dataclass(frozen=True)
class Inputs:
    file: str
    prompts: dict[str, str]
    default_prompt: str
    is_embedder: bool
    lengths: dict[str, int]  # by task, with "" for none; 0 where the tokenizer's limit holds
    tokenizer_length: int | None  # 0 for no limit; None where the folder has no tokenizer
    truncation: str  # "" if texts are never cut
    cuts_left: bool
    lowers: bool
    adds_special_tokens: bool
    has_token_types: bool | None  # None for the tokenizer's habit
    messages: Messages | None
    media: dict[str, object]  # its processing_kwargs for images, video and sound
    unknown: dict[str, object]  # what may change the answer and is not applied

    def choose(self, input_type: object) -> tuple[str, str]:
        """The prompt and the task, as in `encode_query`, `encode_document` or `prompt_name`."""
        if input_type is None:
            return self.default_prompt, ""
        name = str(input_type)
        name = name if name in self.prompts else _COHERE_NAMES.get(name, name)
        if name not in self.prompts:
            known = list_names(self.prompts, 16) or "none"
            raise Unanswerable(
                f"it has no prompt for the input_type '{printable(input_type)}'. It has: {known}"
            )
        return self.prompts[name], name if self.is_embedder and name in (QUERY, DOCUMENT) else ""

    def longest(self, task: str, served: int, positions: int) -> int:
        """In tokens, or 0. `served` is the base tokenizer's limit, and `positions` the model's."""
        own = served if self.tokenizer_length is None else self.tokenizer_length
        usual = min((each for each in (own, positions) if 0 < each < _NO_LIMIT), default=0)
        return (self.lengths.get(task) or usual) if self.truncation else 0

    def check_applied(self, base: "Inputs | None") -> None:
        """A setting that the base model also has is as much applied as it is there."""
        theirs = base.unknown if base else {}
        if names := [key for key, value in self.unknown.items() if (key, value) not in theirs.items()]:
            raise unserved(self.file, f"sets {list_names(names)}, which cannot be applied")


def transformer_config(folder: Path) -> SettingsFile:
    files = (SettingsFile.read(folder, f"sentence_{model}_config.json") for model in _MODELS)
    return next((file for file in files if file.fields), SettingsFile("sentence_bert_config.json"))


def tokenizer_length(tokenizer: SettingsFile) -> int | None:
    if not tokenizer.fields:
        return None
    if tokenizer.fields.get("model_max_length") == float("inf"):
        return 0
    length = tokenizer.count("model_max_length") or tokenizer.count("max_len")
    return length if length < _NO_LIMIT else 0


def read(config: SettingsFile, settings: SettingsFile, tokenizer: SettingsFile, is_pooled: bool) -> Inputs:
    """From sentence_bert_config.json, config_sentence_transformers.json and tokenizer_config.json."""
    given = {new: config.part(old if old in config.fields else new) for old, new in _OLD_NAMES.items()}
    loading, processing = given["processor_kwargs"], config.part("processing_kwargs")
    messages = _messages(config, processing.part("chat_template"))
    options = {task: _options(config, task, messages is not None) for task in ("", QUERY, DOCUMENT)}
    usual, fixed = options[""], loading.count("model_max_length") or config.count("max_seq_length")
    is_embedder = is_pooled or settings.get("model_type", "") == "SentenceTransformer"
    prompts = _prompts(settings, is_embedder)
    names: list[object] = tokenizer.get("model_input_names", [])
    has_token_types = "token_type_ids" in names if names else None
    if usual.fields.get("return_token_type_ids") is not None:
        has_token_types = usual.get("return_token_type_ids", True)
    sides = SettingsFile(config.name, tokenizer.fields | loading.fields)
    return Inputs(
        file=config.name,
        prompts=prompts,
        default_prompt=prompts.get(settings.get("default_prompt_name", ""), ""),
        is_embedder=is_embedder,
        lengths={task: min(each.count("max_length") or fixed, _NO_LIMIT) for task, each in options.items()},
        tokenizer_length=tokenizer_length(tokenizer),
        truncation=_truncation(usual),
        cuts_left=sides.get("truncation_side", "") == "left",
        lowers=bool(config.fields.get("do_lower_case")),
        adds_special_tokens=usual.get("add_special_tokens", True),
        has_token_types=has_token_types,
        messages=messages,
        media={kind: own for kind in MEDIA if (own := processing.part(kind).fields)},
        unknown=dict(_unknown(config, given, usual, sides, is_pooled)),
    )


def _prompts(settings: SettingsFile, is_embedder: bool) -> dict[str, str]:
    saved = settings.part("prompts")
    prompts = dict.fromkeys((QUERY, DOCUMENT) if is_embedder else (), "")
    prompts |= {name: saved.get(name, "") for name in saved.fields}
    longest = max(map(len, prompts.values()), default=0)
    limits.check(f"the length of a prompt in {settings.name}", longest, limits.TEMPLATE_LENGTH)
    if (default := settings.get("default_prompt_name", "")) and default not in prompts:
        raise malformed(settings.name, f"has no prompt '{printable(default)}', its default_prompt_name")
    return prompts


def _messages(config: SettingsFile, saved: SettingsFile) -> Messages | None:
    if "message" not in (modalities := config.part("modality_config")).fields:
        return None
    layout = (message := modalities.part("message")).get("format", "auto")
    if layout not in ("auto", "flat", "structured"):
        raise message.wrong("format", "flat or structured")
    ours = (*_SIZES, *NOT_VARIABLES, "restore_suffix", "chat_template")
    variables = {key: value for key, value in saved.fields.items() if key not in ours}
    has_parts = None if layout == "auto" else layout == "structured"
    return Messages(has_parts, saved.get("chat_template", ""), variables, saved.get("restore_suffix", True))


def _options(config: SettingsFile, task: str, has_messages: bool) -> SettingsFile:
    """The tokenizer's arguments. Which part wins depends on whether there is a template."""
    processing = config.part("processing_kwargs")
    text: dict[str, object] = {"truncation": "longest_first"}
    if task and (length := config.count(f"{task}_length")):
        text["max_length"] = length
    text |= processing.part("text").fields
    common, chat = (processing.part(name).fields for name in ("common", "chat_template"))
    if not has_messages:
        return SettingsFile(config.name, text | common)
    common, chat = ({key: each[key] for key in _SIZES if key in each} for each in (common, chat))
    return SettingsFile(config.name, common | text | chat)


def _truncation(options: SettingsFile) -> str:
    if (strategy := options.fields["truncation"]) is True:
        return _STRATEGIES[0]
    if strategy is False or strategy == "do_not_truncate":
        return ""
    if strategy not in _STRATEGIES:
        raise options.wrong("truncation", "one of the tokenizer's strategies")
    return str(strategy)


def _unknown(
    config: SettingsFile,
    given: dict[str, SettingsFile],
    options: SettingsFile,
    sides: SettingsFile,
    is_pooled: bool,
) -> Iterator[tuple[str, object]]:
    for key, value in config.fields.items():
        if value is not None and key not in (*_READ, *_NO_EFFECT):
            yield key, value
    for name, part in given.items():
        read = ("model_max_length", "truncation_side", "padding_side") * (name == "processor_kwargs")
        yield from ((f"{name}.{k}", v) for k, v in part.fields.items() if k not in (*read, *_NO_EFFECT))
    for key, value in options.fields.items():
        if key not in _TEXT_OPTIONS and (key, value) != ("return_attention_mask", True):
            yield f"processing_kwargs.text.{key}", value
    # Padding is masked, but on the left it moves the positions of the text.
    is_padded = options.fields.get("padding") == "max_length" or options.fields.get("pad_to_multiple_of")
    if is_padded and (options.fields.get("padding_side") or sides.fields.get("padding_side")) == "left":
        yield "processing_kwargs.text.padding", "left"
    chat = config.part("processing_kwargs").part("chat_template").fields
    yield from ((f"processing_kwargs.chat_template.{key}", chat[key]) for key in NOT_VARIABLES if key in chat)
    yield from _other_outputs(config, is_pooled)


def _other_outputs(config: SettingsFile, is_pooled: bool) -> Iterator[tuple[str, object]]:
    """vLLM gives the model's last hidden states, or a classifier's logits."""
    task = config.get("transformer_task", "feature-extraction")
    if task not in _OUTPUTS or (is_pooled and task != "feature-extraction"):
        yield "transformer_task", task
        return
    (output, name), modalities = _OUTPUTS[task], config.part("modality_config")
    if not modalities.fields:
        return
    used = modalities.part("message" if "message" in modalities.fields else "text").fields
    if used.get("method") != "forward" or used.get("method_output_name") not in (output, [output]):
        yield "modality_config", modalities.fields
    if config.get("module_output_name", name) != name:
        yield "module_output_name", config.fields["module_output_name"]
