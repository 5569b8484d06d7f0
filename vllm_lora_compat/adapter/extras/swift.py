"""What ms-swift keeps in args.json. Its templates are code, but it records how each lays out a turn."""

import ast
import re
from dataclasses import dataclass

from vllm_lora_compat.adapter.extras import text
from vllm_lora_compat.adapter.extras.documents import Documents, value_of
from vllm_lora_compat.refusal import AdapterRefused, Code, printable

FILE = "args.json"
_QUESTIONS, _ANSWER = ("zq_first", "zq_second"), "zq_answer"
PROBE = [
    {"role": "user", "content": _QUESTIONS[0]},
    {"role": "assistant", "content": _ANSWER},
    {"role": "user", "content": _QUESTIONS[1]},
]
_RECORD_LENGTH = 32 << 10


@dataclass(frozen=True)
class Swift:
    tokens: tuple[str, ...] = ()
    template: str = ""  # the name of the one that it was trained with, unless that is the model's Jinja
    system: str = ""
    turns: tuple[object, ...] = ()  # `PROBE` in that template: texts, and lists that name special tokens
    opening: tuple[object, ...] | None = None  # before a chat without a system prompt, unless code adds more

    def refusal(self) -> AdapterRefused:
        cause = (
            f"{FILE} names ms-swift's template '{printable(self.template)}', "
            "which is not known to write this chat as the model's template does"
        )
        remedy = f"Save the template that it was trained with in its folder, as {text.TEMPLATE_FILE}."
        return AdapterRefused(Code.SIDE_FILE, cause, remedy)

    def has_turns_of(self, rendered: str, special: dict[str, str]) -> bool:
        """`rendered` is `PROBE` in another template."""
        return bool(self.turns) and _joined(self.turns, special) in rendered

    def has_opening_of(self, rendered: str, special: dict[str, str]) -> bool:
        if self.system or self.opening is None:
            return True
        start, before = special.get("bos_token", ""), rendered.partition(_joined(self.turns, special))[0]
        return before.removeprefix(start) == _joined(self.opening, special).removeprefix(start)


def read(documents: Documents) -> Swift:
    fields = text.swift_args(documents)
    tokens = tuple(each for each in value_of(fields, "new_special_tokens", list) if isinstance(each, str))
    name, system = value_of(fields, "template", str), value_of(fields, "system", str)
    if fields.get("use_chat_template") is False or fields.get("template_backend") == "jinja":
        return Swift(tokens, "", system)
    record = _fields_in(value_of(fields, "template_meta", str))
    if fields.get("system") is None:
        system = value_of(record, "default_system", str)
    if not (prompt := value_of(record, "prompt", list)):
        # Earlier releases record only which template they hold to be the model's own.
        is_models = f"template={name!r}" in value_of(fields, "model_meta", str)
        return Swift(tokens, "" if is_models else name, system)
    first, second = (
        [part.replace("{{QUERY}}", question) if isinstance(part, str) else part for part in prompt]
        for question in _QUESTIONS
    )
    turns = (*first, _ANSWER, *value_of(record, "chat_sep", list), *second)
    is_plain = value_of(record, "template_cls", str).endswith(".Template")
    return Swift(tokens, name, system, turns, tuple(value_of(record, "prefix", list)) if is_plain else None)


def _fields_in(record: str) -> dict[str, object]:
    """It is the repr of a dataclass. Nothing in it is evaluated."""
    try:
        call = ast.parse(re.sub(r"<class ('[\w.<>]+')>", r"\1", record[:_RECORD_LENGTH]), mode="eval").body
        return {str(each.arg): ast.literal_eval(each.value) for each in getattr(call, "keywords", ())}
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return {}


def _joined(parts: tuple[object, ...], special: dict[str, str]) -> str:
    def spelt(part: object) -> str:
        if isinstance(part, list):  # such as ["eos_token_id"]
            return "".join(special.get(str(name).removesuffix("_id"), repr(name)) for name in part)
        return str(part)

    return "".join(map(spelt, parts))
