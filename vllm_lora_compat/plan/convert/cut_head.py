"""A classifier that the engine cut from some rows of the output head, as it does for Qwen3-Reranker."""

import torch

from vllm_lora_compat.adapter.changes import LowRank, ReplacedRows, ScaleShift
from vllm_lora_compat.adapter.saved import SavedModule
from vllm_lora_compat.mappers.heads import is_in_head
from vllm_lora_compat.plan.convert.job import Job
from vllm_lora_compat.plan.convert.placing import Placement
from vllm_lora_compat.plan.convert.tables import table_changes
from vllm_lora_compat.plan.description import Kind
from vllm_lora_compat.refusal import MERGE, AdapterRefused, Code


def fold(job: Job, placement: Placement) -> None:
    """Turns what is placed on the head into a saved classifier."""
    model = job.served.description
    head = model.table(Kind.HEAD)
    if not (model.label_tokens and head and head.name in placement.modules):
        return
    ((target, saved),) = placement.modules.pop(head.name)
    classifier = [module for module in model.modules.values() if is_in_head(module.name)][-1]
    changes = table_changes(job, target, saved)
    if not changes or classifier.name in placement.modules:  # it was trained with a classifier of its own
        return
    known = job.served.tokens() or {}
    if not known.keys() >= set(model.label_tokens):
        cause = "changes the rows that this server's classifier was cut from, but their tokens are not known"
        raise AdapterRefused(Code.CLASSIFIER, cause, f"Serve it with the tokenizer. Or: {MERGE}.")
    ids = torch.tensor([known[token] for token in model.label_tokens])
    weight, bias = job.served.base.read(target, "weight")[ids].float(), torch.zeros(len(ids))
    for change in changes:
        if isinstance(change, ReplacedRows):
            label, row = (ids[:, None] == change.ids).nonzero().t()
            weight[label] = change.rows[row].float()
        elif isinstance(change, LowRank):
            (factors,) = change.slices
            weight += factors.scale * factors.b[ids].float() @ factors.a.float()
        elif isinstance(change, ScaleShift):
            weight, bias = weight * change.scale[ids, None], change.shift[ids]
    if classifier.shape[0] < len(ids):  # one score: the second token's against the first's
        weight, bias = weight.diff(dim=0), bias.diff()
    whole = SavedModule(classifier.name, copied_weight=weight, bias=bias)
    placement.modules[classifier.name] = [(model.targets[classifier.name], whole)]
