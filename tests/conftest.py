import json

import pytest

import importer


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Run a command in an empty folder, after writing each keyword as a JSON file."""
    monkeypatch.chdir(tmp_path)

    def run(*argv, **files):
        for name, content in files.items():
            (tmp_path / name).write_text(json.dumps(content, indent=1))
        return importer.main([str(argument) for argument in argv]), *capsys.readouterr()

    return run
