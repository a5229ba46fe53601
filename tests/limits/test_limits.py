"""`make bench-limits` times the same cases."""

import pytest

from tests.limits.cases import CASES, capped_site


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with capped_site(tmp_path_factory.mktemp("limits")) as started:
        yield started


@pytest.mark.parametrize("name", CASES)
def test_input_ten_times_past_a_limit_is_refused_within_1_gb(site, name):
    prepare, words = CASES[name]
    assert words in prepare(site)()
