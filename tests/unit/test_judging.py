import math
import random

import pytest

from vllm_lora_compat.cli.verify.judging import Rounding, judge


def moved(answers, size, seed):
    draw = random.Random(seed)
    return [[value + draw.gauss(0, size) for value in row] for row in answers]


BASE = moved([[0.0] * 5] * 24, 3, seed=0)


@pytest.mark.parametrize(
    ("noise", "effect", "applied", "verdict"),
    [
        (1e-6, 0.5, 1, "matches"),
        (0.08, 0.5, 1, "matches"),  # a quantised server
        (1e-6, 0.01, 0, "ignored"),  # weak enough to pass any fixed tolerance that allows for the one above
        (0.02, 0.5, 0, "ignored"),
        (1e-6, 0.5, 0.9, "differs"),
        (0.02, 0.5, 0.5, "differs"),
        (0.08, 0.1, 1, "cannot tell"),
        (0.08, 0.1, 0, "cannot tell"),
        (1e-6, 0, 0, "cannot tell"),
    ],
)
def test_the_error_is_judged_against_the_effect_and_the_noise(noise, effect, applied, verdict):
    peft, served = moved(BASE, effect, seed=1), moved(BASE, effect * applied, seed=1)
    assert judge(moved(served, noise, seed=2), moved(BASE, noise, seed=3), peft, BASE).verdict == verdict


def test_a_head_with_other_labels_than_the_servers_base():
    own, theirs = moved([[-0.1, -2.5, -4.0]] * 6, 0.5, seed=1), [[-0.7, -0.7]] * 6
    assert judge(own, theirs, own, None).verdict == "matches"
    assert judge(theirs, theirs, own, None).verdict == "ignored"
    constant = [[-0.1, -2.5, -4.0]] * 6  # any adapter under a head that ignores its input
    assert doubt(constant, theirs, constant, None) == "alike answers"


def test_answers_that_are_not_numbers_never_match():
    peft = moved(BASE, 0.5, seed=1)
    assert judge([[float("nan")] * 5] * 24, BASE, peft, BASE).verdict == "differs"


def doubt(*answers):
    found = judge(*answers)
    assert found.verdict == "cannot tell"
    return found.reason


def head(seed, size=1.0):
    return moved([[0.0] * 4] * 24, size, seed)


@pytest.mark.parametrize("noise", [0, 0.02, 0.3, 3, 60, math.inf, math.nan])
@pytest.mark.parametrize("size", [0.01, 1, 100])
@pytest.mark.parametrize("rounding", [None, Rounding(0.01, 0.01), Rounding(0.01, 0), Rounding(math.inf, 1)])
def test_another_head_never_matches_though_the_effect_is_infinite(noise, size, rounding):
    for peft_base in (BASE, None):
        found = judge(head(2, size), moved(BASE, noise, seed=3), head(1, size), peft_base, rounding)
        assert found.verdict != "matches"


def test_a_large_effect_does_not_excuse_a_large_noise():
    peft = moved(BASE, 50, seed=1)
    assert doubt(moved(peft, 5, seed=2), moved(BASE, 5, seed=3), peft, BASE) == "other base"


def test_a_base_model_of_another_form_is_named():
    assert doubt(head(1), head(2), head(1), BASE) == "other base"


def test_answers_that_hardly_depend_on_the_probe_show_nothing():
    alike = moved([[-9.0] * 5] * 24, 0.01, seed=1)
    assert doubt(alike, moved(BASE, 0.02, seed=3), alike, BASE) == "alike answers"


@pytest.mark.parametrize("usable", [0, 1, 3])
def test_a_few_probes_are_not_enough(usable):
    peft, missing = moved(BASE, 0.5, seed=1), [[]] * (24 - usable)
    assert doubt(peft[:usable] + missing, BASE, peft, BASE) == "few probes"
    assert doubt(peft, BASE[:usable] + missing, peft, BASE) == "few probes"


def test_the_effect_counts_only_where_the_server_answered():
    peft = BASE[:12] + moved(BASE[12:], 5, seed=1)
    assert doubt(BASE[:12] + [[]] * 12, BASE, peft, BASE) == "weak effect"


def test_a_reference_that_is_not_numbers_is_named():
    assert doubt(BASE, BASE, [[math.nan] * 5] * 24, BASE) == "no reference"


@pytest.mark.parametrize("gain", [0.05, 20])
def test_the_noise_is_scaled_to_the_adapters_head(gain):
    peft, served_base, rounding = head(1, gain), moved(BASE, 0.03, seed=3), Rounding(0.02 * gain, 0.02)
    verdicts = [
        judge(moved(peft, error * gain, seed=2), served_base, peft, BASE, rounding).verdict
        for error in (0.03, 0.3)
    ]
    assert verdicts == ["matches", "differs"]
