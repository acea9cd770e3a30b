"""Giving a merged model to Ollama, so that it reads the prompts that it was trained on."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

from avatar_engine.core.errors import AvatarError, InputError, missing_extra
from avatar_engine.core.tokens import shorten
from avatar_engine.models import ollama_template
from avatar_engine.models.endpoint import Endpoint
from avatar_engine.models.local.template import Template

_MODELFILE, _GGUF = "Modelfile", "model.gguf"
_HOST, _PORT = "127.0.0.1", 11434
_MAX_WINDOW = 16_384  # Ollama reserves memory for the whole window


def prepare(folder: Path, endpoint: Endpoint) -> None:
    """Add to a merged model's folder what `ollama create` needs."""
    try:
        import transformers

        from avatar_engine.models.local import gguf_file
    except ImportError as error:
        raise missing_extra("exporting to Ollama", "train", error) from None
    template = Template(
        transformers.AutoTokenizer.from_pretrained(folder), endpoint.template_variables()
    )
    config = json.loads((path := folder / "config.json").read_bytes())
    rope = config.get("rope_parameters") or {}
    if "rope_theta" in rope:  # Ollama knows only the older names, and guesses without them
        config["rope_theta"] = rope["rope_theta"]
        if rope.get("rope_type", "default") != "default":
            config["rope_scaling"] = rope
        path.write_text(json.dumps(config, indent=2), encoding="utf-8")
    if is_converted := gguf_file.is_needed(folder, config):
        gguf_file.write(folder, config, template, folder / _GGUF)
    lines = [
        f"FROM ./{_GGUF}" if is_converted else "FROM .",
        f'TEMPLATE """{ollama_template.of(template, endpoint.native)}"""',
        f'PARAMETER stop """{template.tokenizer.decode([template.end])}"""',
        f"PARAMETER num_ctx {min(config.get('max_position_embeddings', _MAX_WINDOW), _MAX_WINDOW)}",
        "PARAMETER temperature 0",
        "PARAMETER repeat_penalty 1",  # Ollama's 1.1 spoils calls, and copying from results
    ]
    (folder / _MODELFILE).write_text("\n".join(lines) + "\n", encoding="utf-8")


def base_url() -> str:
    """Of the server that the `ollama` command talks to."""
    host = os.environ.get("OLLAMA_HOST", "").strip()
    place = urlsplit(host if "://" in host else f"http://{host}")
    port = "" if place.port or "://" in host else f":{_PORT}"
    address = place.netloc if place.hostname else _HOST + place.netloc
    return f"{place.scheme}://{address}{port}{place.path.rstrip('/')}/v1"


def check_free(name: str) -> None:
    """That Ollama runs, and that no model of its would be replaced."""
    if not shutil.which("ollama"):
        raise InputError("the ollama command is not on the PATH. Install it from ollama.com.")
    if not re.fullmatch(r"\w[\w.:/-]*", name, re.ASCII):
        raise InputError(f"{name!r} cannot be a model's name in Ollama. Try one like my-agent.")
    names = {line.split()[0].lower() for line in _run("list").splitlines()[1:] if line.strip()}
    if names & {name.lower(), f"{name.lower()}:latest"}:
        raise InputError(f"Ollama already has {name}. Choose a new name, or run: ollama rm {name}")


def create(name: str, folder: Path) -> None:
    _run("create", name, "--file", str((folder / _MODELFILE).absolute()))


def _run(*arguments: str) -> str:
    done = subprocess.run(["ollama", *arguments], capture_output=True, encoding="utf-8")
    if done.returncode:
        cause = shorten(done.stderr.rpartition("Error: ")[2].strip(), 300)
        raise AvatarError(f"ollama {arguments[0]} failed: {cause.rstrip('.')}.")
    return done.stdout
