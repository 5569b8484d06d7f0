"""One engine's times beside another's, with their spread."""

import statistics


def summary(turns: list[list[float]], engine: int) -> str:
    """Each turn has every engine's seconds. The ratios are to the first, with their middle half."""
    text = f"{statistics.median(turn[engine] for turn in turns) * 1000:.2f} ms"
    low, middle, high = statistics.quantiles([turn[engine] / turn[0] for turn in turns], method="inclusive")
    return f"{text}, {middle:.3f} times plain LoRA ({low:.3f} to {high:.3f})" if engine else text
