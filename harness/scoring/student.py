"""Student's t distribution."""

# Every summary needs this quantile. As a constant it spares `harness check` the import of SciPy, which
# would double its time, and keeps stored intervals independent of SciPy's version.
QUANTILE_975_OF_2 = 4.302652729749462


def quantile(probability: float, degrees: int) -> float:
    from scipy.special import stdtrit  # Slow to import, though a third as slow as scipy.stats.

    return float(stdtrit(degrees, probability))
