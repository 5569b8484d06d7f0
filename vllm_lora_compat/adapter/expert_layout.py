"""How the columns of a stacked lora_B are shared out among the experts. Its shape does not tell."""

from collections.abc import Iterator, Mapping
from enum import Enum

from vllm_lora_compat.refusal import MERGE, AdapterRefused, Code, printable

FIELD, _RECORD = "lora_B_layout", "unsloth_fused_expert_lora"


class ExpertLayout(Enum):
    RANK_MAJOR = "rank_major"  # PEFT's: column j is expert j % experts
    BY_EXPERT = "grouped_by_expert"  # earlier Unsloth's: column j is expert j // rank


def layout_of(values: Mapping[str, object]) -> ExpertLayout | None:
    """None for what Unsloth saved before it recorded the layout, and may have packed either way."""
    record = {FIELD: values.get(FIELD), _RECORD: values.get(_RECORD)}
    stated, of_a = set(_stated(record, FIELD)), set(_stated(record, "lora_A_layout"))
    known = {layout.value for layout in ExpertLayout}
    if len(stated) > 1 or stated - known or of_a - {ExpertLayout.BY_EXPERT.value}:
        cause = f"its experts' factors are packed in a way that is not known ({printable(record)})"
        raise AdapterRefused(Code.UNSUPPORTED_METHOD, cause, f"{MERGE}.")
    if stated:
        return ExpertLayout(stated.pop())
    origin = values.get("auto_mapping")
    return None if isinstance(origin, Mapping) and origin.get("unsloth_fixed") else ExpertLayout.RANK_MAJOR


def _stated(record: object, field: str) -> Iterator[str]:
    for key, value in record.items() if isinstance(record, Mapping) else ():
        if key == field and value is not None:
            yield str(value).lower()
        yield from _stated(value, field)
