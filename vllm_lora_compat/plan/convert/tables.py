"""Changes to embeddings and to the output head."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from vllm_lora_compat.adapter.changes import Change, Factors, LowRank, ReplacedRows, ScaleShift
from vllm_lora_compat.adapter.config import CONVERT
from vllm_lora_compat.adapter.saved import SavedModule
from vllm_lora_compat.plan.convert.deriving import Task
from vllm_lora_compat.plan.convert.job import Job
from vllm_lora_compat.plan.convert.variants import update_of
from vllm_lora_compat.plan.description import Kind, ModelDescription, Region, ServedModule, TargetModule
from vllm_lora_compat.plan.resolve.names import WRONG_BASE
from vllm_lora_compat.refusal import MERGE, MERGE_OR_PARTIAL, AdapterRefused, Code


def share_tied(job: Job, embedding: SavedModule, head: SavedModule) -> tuple[SavedModule, SavedModule]:
    """Gives each of two tied tables what PEFT lets reach it through the other."""
    shared = head.base_weight if embedding.base_weight is None else embedding.base_weight
    if shared is not None and head.base_weight is not None and not torch.equal(shared, head.base_weight):
        cause = "the embedding and the head share one weight here, but were saved with different ones"
        raise AdapterRefused(Code.AMBIGUOUS, cause, f"{WRONG_BASE} Otherwise: {MERGE}.")
    if job.config.residual_init and head.a is not None and shared is None:
        cause = f"{job.config.residual_init} on a tied head also changed the embedding, which was not saved"
        raise AdapterRefused(Code.NOT_REPRODUCIBLE, cause, CONVERT)
    embedding, head = replace(embedding, base_weight=shared), replace(head, base_weight=shared)
    follows_tokens = head.copied_weight is None or head.is_under_tokens
    if embedding.token_rows is not None and head.token_rows is None and follows_tokens:
        head = replace(head, token_rows=embedding.token_rows, token_ids=embedding.token_ids)
    if job.config.ties_adapters and head.copied_weight is None:
        head = replace(head, copied_weight=embedding.copied_weight)
    return embedding, head


def _tied_copy(model: ModelDescription, table: ServedModule) -> str:
    """A masked-word head may be an ordinary linear layer, under any name."""
    if not (model.is_tied and table.is_token_table) or model.table(Kind.HEAD):
        return ""
    shape = (model.vocabulary, table.shape[1])
    in_pooler = (module for module in model.modules.values() if module.region is Region.POOLER)
    return next((module.name for module in in_pooler if module.shape == shape), "")


def table_changes(job: Job, target: TargetModule, saved: SavedModule) -> list[Change]:
    tokens, is_head = target.module.shape[0], target.module.kind is Kind.HEAD
    changes: list[Change] = []
    ids, rows = job.derivations.now(Task("rows", target, lambda: _replaced_rows(job, target, saved)))
    is_shared = job.config.ties_adapters or (len(ids) and saved.copied_weight is None)
    if is_shared and not is_head and (copy := _tied_copy(job.served.description, target.module)):
        cause = f"it is tied to {copy}, which the engine keeps as a layer of its own"
        raise AdapterRefused(Code.UNSUPPORTED_LAYER, cause, MERGE_OR_PARTIAL)
    if len(ids):
        bias = job.base_bias(target, tokens)[ids] if is_head and target.module.has_bias else None
        changes.append(ReplacedRows(ids, rows, bias))
    update = update_of(job, target, saved)
    if factors := update.factors:
        a, b = (
            (factors.a, _padded(factors.b, tokens))
            if is_head
            else (_padded(factors.a.t(), tokens).t(), factors.b)
        )
        changes.append(LowRank((Factors(a, b, factors.scale),)))
    if after := update.scale_shift:
        missing = (0, tokens - len(after.scale) if is_head else 0)
        changes.append(ScaleShift(pad(after.scale, missing, value=1), pad(after.shift, missing)))
    return changes


def _padded(rows: Tensor, length: int) -> Tensor:
    return rows if len(rows) == length else pad(rows, (0, 0, 0, length - len(rows)))


def _replaced_rows(job: Job, target: TargetModule, saved: SavedModule) -> tuple[Tensor, Tensor]:
    ids, rows = torch.zeros(0, dtype=torch.long), torch.zeros(0, target.shape[1])
    if saved.weight is not None:
        if piece := job.served.live_piece(target, "weight"):
            changed = job.changed_in_pieces(target, "weight", piece, saved.weight)
        else:
            base = job.served.base.read(target, "weight")[: len(saved.weight)]
            changed = job.changed_rows(saved.weight[: len(base)], base)
        ids = pad(changed, (0, len(saved.weight) - len(changed)), value=True).nonzero().flatten()
        rows = saved.weight if len(ids) == len(saved.weight) else saved.weight[ids]
    if saved.token_rows is not None:
        trained = torch.tensor(saved.token_ids, dtype=torch.long)
        tokens = len(saved.weight) if saved.weight is not None else job.served.description.vocabulary
        if (trained >= min(tokens, target.shape[0])).any():
            cause = f"trains token {int(trained.max())}, but no table with that many rows was saved"
            remedy = "Save the adapter again with save_pretrained(..., save_embedding_layers=True)."
            raise AdapterRefused(Code.VOCABULARY, cause, remedy)
        kept = ~torch.isin(ids, trained)
        ids = torch.cat([ids[kept], trained])
        rows = torch.cat([rows[kept].float(), saved.token_rows.float()])
    return ids, rows
