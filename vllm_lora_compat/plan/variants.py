"""LoRA and its variants on one weight, as factors followed by a scale and a shift."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from vllm_lora_compat.adapter.changes import Factors, ScaleShift
from vllm_lora_compat.adapter.config import CONVERT
from vllm_lora_compat.adapter.saved import SavedModule
from vllm_lora_compat.plan.description import Kind, Site
from vllm_lora_compat.plan.job import CHUNK_ROWS, Job
from vllm_lora_compat.plan.memo import digest
from vllm_lora_compat.refusal import AdapterRefused, Code


@dataclass(frozen=True)
class Update:
    """The output becomes `scale * (W x + bias + factors x) + shift`."""

    factors: Factors | None = None
    scale_shift: ScaleShift | None = None


def update_of(job: Job, site: Site, saved: SavedModule, bias: Tensor | None = None) -> Update:
    """`bias` is the one that the output will already hold, where that is not the base's."""

    @cache
    def weight() -> Tensor:
        whole = job.served.base.read(site, "weight") if saved.weight is None else saved.weight
        if saved.token_rows is not None:
            whole = whole.index_copy(0, torch.tensor(saved.token_ids), saved.token_rows.to(whole.dtype))
        assert saved.a is not None and saved.b is not None
        return whole[: saved.a.shape[1]].t() if saved.is_embedding else whole[: len(saved.b)]

    factors = _factors(job, site, saved, weight)
    scale = None
    if saved.magnitude is not None and factors is not None:
        scale = saved.magnitude.float() / _row_norms(job, site, saved, factors, weight)
        if not scale.isfinite().all():
            cause = "DoRA divides by a row of zeros, which gives NaN in PEFT too"
            raise AdapterRefused(Code.NOT_FINITE, cause, "Train it again without DoRA on this module.")
    if factors is not None and not (_any(factors.b) and factors.scale and _any(factors.a)):
        factors = None  # never trained, like a frozen tower's: it needs no room
    return Update(factors, _scale_shift(job, site, saved, scale, bias))


def _any(tensor: Tensor) -> bool:
    return bool(tensor[:1].any() or tensor.any())  # the first row nearly always decides


def checked_scale(job: Job, name: str, rank: int) -> float:
    if rank != (declared := job.config.rank_of(name)):
        cause = f"the factors have rank {rank}, but the config says {declared}, so the scale is unknown"
        raise AdapterRefused(Code.WRONG_SHAPE, cause, "Use the adapter_config.json saved with these weights.")
    return job.config.scale_of(name)


def _factors(job: Job, site: Site, saved: SavedModule, weight: Callable[[], Tensor]) -> Factors | None:
    if saved.a is None or saved.b is None:
        return None
    # A head whose factors are tied to the embedding's has that one's rank, but keeps its own scale.
    is_tied = job.config.ties_adapters and site.host.kind is Kind.HEAD
    scale = job.config.scale_of(saved.name) if is_tied else checked_scale(job, saved.name, len(saved.a))
    trained = Factors(saved.a, saved.b, scale)
    method = job.config.residual_init
    # PEFT starts embeddings in the plain way, and a weight saved beside the factors is the residual.
    if not method or saved.is_embedding or saved.weight is not None:
        return trained
    if job.served.base.is_quantised(site):
        cause = f"{method} started from base weights that cannot be recovered from this quantised model"
        raise AdapterRefused(Code.NOT_REPRODUCIBLE, cause, CONVERT)
    key = (method, site.name, trained.rank)
    a, b = job.served.memo.get(key, lambda: _INITS[method](weight().float(), trained.rank))
    removed = b if method == "pissa" else b * trained.scale
    return Factors(torch.cat([trained.a.float(), a]), torch.cat([trained.scaled_b(), -removed], dim=1))


def _principal_part(weight: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    left, values, right = torch.linalg.svd(weight, full_matrices=False)
    root = values[:rank].sqrt()
    return root[:, None] * right[:rank], left[:, :rank] * root


def _leading_qr(weight: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    # The first columns of Q depend on the first columns of the weight alone.
    basis = torch.linalg.qr(weight[:, :rank])[0]
    return basis.t() @ weight, basis


_INITS = {"pissa": _principal_part, "olora": _leading_qr}


def _row_norms(
    job: Job, site: Site, saved: SavedModule, factors: Factors, weight: Callable[[], Tensor]
) -> Tensor:
    def measure() -> tuple[Tensor]:
        a = factors.a.float()
        chunks = zip(weight().split(CHUNK_ROWS), factors.scaled_b().split(CHUNK_ROWS), strict=True)
        return (torch.cat([torch.addmm(rows.float(), b, a).norm(dim=1) for rows, b in chunks]),)

    if saved.weight is not None or saved.token_rows is not None:
        return measure()[0]
    return job.served.memo.get(("dora", site.name, factors.scale, digest(factors.a, factors.b)), measure)[0]


def _scale_shift(
    job: Job, site: Site, saved: SavedModule, scale: Tensor | None, held: Tensor | None
) -> ScaleShift | None:
    new_bias = job.if_changed(site, "bias", saved.bias) if held is None else None
    added = None
    if saved.b_bias is not None and saved.b_bias.any():
        added = saved.b_bias.float() * job.config.scale_of(saved.name)
    parts = [part for part in (scale, new_bias, added) if part is not None]
    if not parts:
        return None
    rows = len(parts[0])
    shift = torch.zeros(rows) if added is None else added
    if scale is not None or new_bias is not None:
        held = job.base_bias(site, rows) if held is None else held.float()
        # DoRA scales the product with the weight, but not the bias.
        shift = (
            shift + (held if new_bias is None else new_bias.float()) - held * (1 if scale is None else scale)
        )
    return ScaleShift(torch.ones(rows) if scale is None else scale, shift)
