"""Adapters whose tables were resized, or whose tokenizer has added tokens."""

from collections.abc import Collection, Iterable, Mapping

from vllm_lora_compat import settings
from vllm_lora_compat.adapter.saved import Adapter, SavedModule
from vllm_lora_compat.mappers.embeddings import INPUT_NAMES, OUTPUT_NAMES
from vllm_lora_compat.plan.description import ServedModel
from vllm_lora_compat.plan.job import Job
from vllm_lora_compat.plan.names import WRONG_BASE
from vllm_lora_compat.plan.shapes import saved_rows
from vllm_lora_compat.refusal import ADAPTER_PATH, AdapterRefused, Code, list_names

# Base models pad their tables by a few percent, which resizing to the tokenizer's length removes.
MAX_PADDING = 0.05


def table_length(adapter: Adapter) -> int:
    """By name alone, for start-up, when there is no model yet. 0 if no table is saved."""
    tables = (m for m in adapter.modules if m.name.rpartition(".")[2] in INPUT_NAMES | OUTPUT_NAMES)
    return max((saved_rows(table) or 0 for table in tables), default=0)


def vocabulary_of(served: ServedModel, tables: Collection[SavedModule], capacity: int) -> int:
    """How many tokens the adapter knows. `tables` are the embedding and the head, changed or not."""
    model = served.description
    lengths = {rows for table in tables if (rows := saved_rows(table))} or {model.vocabulary}
    if len(lengths) > 1:
        cause = (
            f"the shapes of its embedding and head differ: {' and '.join(map(str, sorted(lengths)))} tokens"
        )
        raise AdapterRefused(Code.WRONG_SHAPE, cause, WRONG_BASE)
    tokens = lengths.pop()
    sizes = f"its tables have {tokens} rows where the base model's have {model.vocabulary}"
    if tokens < model.vocabulary * (1 - MAX_PADDING):
        raise AdapterRefused(Code.WRONG_SHAPE, f"the shapes do not match: {sizes}", WRONG_BASE)
    if tokens > model.vocabulary and any(table.weight is None for table in tables):
        remedy = "Save the adapter again with save_pretrained(..., save_embedding_layers=True)."
        raise AdapterRefused(Code.VOCABULARY, f"{sizes}, and the new rows were not all saved", remedy)
    if tokens > capacity:
        flag = f"--tokenizer {ADAPTER_PATH} and " * (not served.reads_adapter_tokenizer)
        remedy = (
            f"Restart with {flag}{ADAPTER_PATH} added to {settings.RESERVE}, and speculative decoding off."
        )
        raise AdapterRefused(Code.VOCABULARY, f"{sizes}, and no room was made for the new ones", remedy)
    return tokens


def check_added_tokens(job: Job, added: Mapping[str, int], trained_ids: Iterable[int]) -> None:
    """Text that holds a token unknown to the served tokenizer would never reach that token's rows."""
    served = None if not added or job.served.reads_adapter_tokenizer else job.served.tokens()
    if served is None:
        return
    missing = {token: index for token, index in added.items() if served.get(token) != index}
    if not missing:
        return
    cause = f"its tokenizer has tokens that the served one lacks ({list_names(missing)})"
    remedy = f"Restart with --tokenizer {ADAPTER_PATH}."
    if not set(missing.values()).isdisjoint(trained_ids):
        raise AdapterRefused(Code.VOCABULARY, cause, remedy)
    job.findings.warnings.append(f"{cause}. If prompts use them: {remedy}")
