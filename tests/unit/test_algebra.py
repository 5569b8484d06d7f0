"""The cheap forms against the plain ones, in float64."""

import pytest
import torch

from vllm_lora_compat.plan.base_weights import algebra


def with_spectrum(values, rows, columns):
    left, right = (torch.linalg.qr(torch.randn(size, len(values)))[0] for size in (rows, columns))
    return left * values @ right.t()


WEIGHTS = {
    "flat": lambda: torch.randn(900, 700),
    "wide_and_half": lambda: torch.randn(700, 1100).bfloat16(),
    "decaying": lambda: with_spectrum(torch.arange(1, 501) ** -0.6, 600, 500),
    "one_outlier": lambda: torch.randn(700, 700) + 0.5,
    "repeated": lambda: with_spectrum(torch.cat([torch.full((7,), 3.0), torch.rand(300)]), 500, 500),
    "lower_rank": lambda: torch.randn(500, 3) @ torch.randn(3, 500),
    "small": lambda: torch.randn(40, 24),
    "zero": lambda: torch.zeros(300, 300),
}


@pytest.mark.parametrize("kind", WEIGHTS)
def test_the_principal_part_is_the_full_decompositions(kind):
    torch.manual_seed(0)
    weight = WEIGHTS[kind]()
    left, values, right = torch.linalg.svd(weight.double(), full_matrices=False)
    a, b = algebra.principal_part(weight, 8)
    error = torch.linalg.matrix_norm(b @ a - left[:, :8] * values[:8] @ right[:8], 2)
    assert error <= 2e-4 * values[7] + 2e-6 * values[0]
    torch.testing.assert_close(
        a.norm(dim=1), b.norm(dim=0), atol=1e-3, rtol=1e-3
    )  # so half precision holds both


def test_a_large_weight_needs_no_full_decomposition(monkeypatch):
    monkeypatch.delattr(torch.linalg, "svd")
    torch.manual_seed(0)
    assert [part.shape for part in algebra.principal_part(WEIGHTS["flat"](), 8)] == [(8, 700), (900, 8)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_row_norms_hold_where_the_factors_cancel_the_weight(dtype):
    torch.manual_seed(0)
    a, b, weight = torch.randn(4, 2048), torch.randn(300, 4), torch.randn(300, 2048)
    weight[5], weight[6], b[6] = 0.01 * weight[5] - b[5] @ a, 0, 0
    expected = (weight.to(dtype).double() + b.double() @ a.double()).norm(dim=1).float()
    torch.testing.assert_close(algebra.merged_row_norms(weight.to(dtype), a, b), expected, atol=0, rtol=1e-5)


def test_leading_qr_is_the_start_of_the_whole():
    weight = torch.randn(300, 2000, generator=torch.Generator().manual_seed(0))
    (a, b), (q, r) = algebra.leading_qr(weight, 4), torch.linalg.qr(weight)
    torch.testing.assert_close(b @ a, q[:, :4] @ r[:4], atol=1e-4, rtol=0)
