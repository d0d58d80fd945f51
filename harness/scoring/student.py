"""Student's t distribution."""

# Every summary's intervals rest on this quantile. As a constant it keeps them independent of SciPy's version.
QUANTILE_975_OF_2 = 4.302652729749462


def quantile(probability: float, degrees: int) -> float:
    from scipy.special import stdtrit  # Slow to import, though a third as slow as scipy.stats.

    return float(stdtrit(degrees, probability))
