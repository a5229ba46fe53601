from datetime import timedelta

from tiltyard.commands.bus_access import command_settings
from tiltyard_schemas import Topic


def test_a_command_expires_the_embedded_log_only_by_a_period_that_it_is_given(
    monkeypatch, tmp_path
):
    monkeypatch.setenv("TILTYARD_HOME", str(tmp_path))
    monkeypatch.setenv("TILTYARD_PROGRESS_RETENTION_DAYS", "2")
    periods = command_settings().retention_periods
    expiring = {topic: period for topic, period in periods.items() if period.days < 365_000}
    assert expiring == {Topic.PROGRESS: timedelta(days=2)}
