import pytest
from hypothesis import settings

from fedworth.cli import main
from tests import federations

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _private_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def trained():
    """Four clients who trained a small perceptron for four rounds."""
    return federations.train(federations.perceptron())


@pytest.fixture
def run(trained, tmp_path):
    return trained.record(tmp_path / "run")


@pytest.fixture
def cli(capsys):
    """Run the command line in this process, and return (status, stdout, stderr)."""

    def call(*arguments):
        with pytest.raises(SystemExit) as exit_:
            main([str(argument) for argument in arguments])
        return exit_.value.code, *capsys.readouterr()

    return call
