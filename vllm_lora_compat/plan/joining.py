"""One pair of factors for a layer whose parts were trained apart."""

import torch
from torch.nn.functional import pad

from vllm_lora_compat.adapter.formats.split_projections import Split, splits_in
from vllm_lora_compat.adapter.grouping import FROM_TRAINER
from vllm_lora_compat.adapter.saved import SavedModule
from vllm_lora_compat.plan.job import Job
from vllm_lora_compat.plan.names import Absent, Found, Resolver
from vllm_lora_compat.plan.variants import checked_scale
from vllm_lora_compat.refusal import AdapterRefused, Code


def with_splits_joined(job: Job, resolver: Resolver, modules: list[SavedModule]) -> list[SavedModule]:
    wholes, parts = [], set()
    for split in () if job.config.residual_init else splits_in(modules):
        if isinstance(_find(resolver, split.parts[0].name), Found):
            continue  # this model holds them apart too
        if found := _find(resolver, split.name):
            parts |= {part.name for part in split.parts}
            try:
                wholes.append(_joined(job, split, found.site.shape[0] if isinstance(found, Found) else 0))
                job.findings.note("joined factors that were saved for the parts of one layer", split.name)
            except AdapterRefused as refusal:
                job.findings.fault(split.name, refusal)
    return [module for module in modules if module.name not in parts] + wholes


def _joined(job: Job, split: Split, rows: int) -> SavedModule:
    pairs = [(p.name, p.a, p.b) for p in split.parts if p.a is not None and p.b is not None]
    if len({a.shape[1] for _, a, _ in pairs}) > 1:
        raise AdapterRefused(Code.WRONG_SHAPE, "its parts take inputs of different widths", FROM_TRAINER)
    b = torch.block_diag(*(b.float() * checked_scale(job, name, len(a)) for name, a, b in pairs))
    if split.has_more_rows and len(b) < rows:
        b = pad(b, (0, 0, 0, rows - len(b)))
    return SavedModule(split.name, torch.cat([a.float() for _, a, _ in pairs]), b, is_scaled=True)


def _find(resolver: Resolver, name: str) -> Found | Absent | None:
    try:
        return resolver.resolve(name)
    except AdapterRefused:
        return None
