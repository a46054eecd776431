from aeppl_sigma.backend import progress as module
from aeppl_sigma.backend.progress import progress

import pytest


@pytest.mark.parametrize(
    ("delay", "enabled", "shown"), [(0, True, True), (0, False, False), (1e9, True, False)]
)
def test_a_bar_shows_only_for_long_work(capsys, monkeypatch, delay, enabled, shown):
    monkeypatch.setattr(module, "DELAY", delay)
    with progress("sweeps", total=2, enabled=enabled) as advance:
        advance(residual=0.5)
    output = capsys.readouterr()
    assert "sweeps" in output.err if shown else output == ("", "")
