"""Fixtures for every test, and the rule that no test may skip in CI."""

import os
import signal
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

SHARED = Path(__file__).resolve().parents[2] / "shared"
NO_SHARED = "the folder of real samples (../shared) is absent"


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a test that would be skipped")


@pytest.fixture(scope="session")
def shared():
    """Other people's real files, which are kept outside the project."""
    if not SHARED.is_dir():
        pytest.skip(NO_SHARED)
    return SHARED


def _fail_skip(report, config):
    if report.skipped and config.getoption("--no-skips") and NO_SHARED not in str(report.longrepr):
        report.outcome = "failed"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _fail_skip((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _fail_skip((yield), collector.config)


def pytest_configure():
    # A shell's background job starts with Ctrl-C ignored, and several tests press it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
