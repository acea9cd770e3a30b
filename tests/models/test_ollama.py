"""What needs no Ollama. test_servers.py gives a student to a real one."""

import pytest

import avatar_engine as ae
from avatar_engine.models import ollama


@pytest.mark.parametrize(
    ("host", "url"),
    [
        ("", "http://127.0.0.1:11434/v1"),
        (":8000", "http://127.0.0.1:8000/v1"),
        ("localhost", "http://localhost:11434/v1"),
        ("[::1]:9", "http://[::1]:9/v1"),
        ("https://localhost/llm/", "https://localhost/llm/v1"),
    ],
)
def test_the_address_is_read_as_ollamas_command_reads_it(host, url, monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", host)
    assert ollama.base_url() == url


def test_only_a_student_goes_to_ollama(learned, tmp_path):
    with pytest.raises(ae.InputError, match="has no trained student"):
        ae.export_to_ollama(learned, tmp_path / "bundle", "name")
    assert not (tmp_path / "bundle").exists()
