import pytest

from benchmarks import soak


@pytest.mark.slow
@pytest.mark.timeout(4 * soak.HANG_SECONDS)
def test_a_short_soak():
    report = soak.run(clients=1, calls=8000)
    assert [figure for figure in report.figures if not figure.met] == []
