import random

import pytest

from vllm_lora_compat.cli.verify.judging import judge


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
    own, theirs = [[-0.1, -2.5, -4.0]] * 6, [[-0.7, -0.7]] * 6
    assert judge(own, theirs, own, None).verdict == "matches"
    assert judge(theirs, theirs, own, None).verdict == "ignored"


def test_answers_that_are_not_numbers_never_match():
    peft = moved(BASE, 0.5, seed=1)
    assert judge([[float("nan")] * 5] * 24, BASE, peft, BASE).verdict == "differs"
