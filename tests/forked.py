"""Commands in processes that are forked from one that has done the slow imports."""

import gc
import multiprocessing
import os
import sys
from pathlib import Path

_FORKS = multiprocessing.get_context("forkserver")
_PACKAGE = Path(__file__).parent.parent / "avatar_engine"
_LIBRARIES = ("pytest", "httpx2", "pandas", "uvicorn", "openai.resources.chat")
_SELDOM = ("integrations", "serving.mcp_server")
_WITH_TORCH = ("train", "models.local")


def preload(training):
    """Choose the imports, before the first command. Those for `training` take ten seconds."""
    files = sorted(_PACKAGE.rglob("[!_]*.py"))
    own = (".".join(file.relative_to(_PACKAGE).with_suffix("").parts) for file in files)
    left_out = _SELDOM if training else _SELDOM + _WITH_TORCH
    modules = [f"avatar_engine.{name}" for name in own if not name.startswith(left_out)]
    if training:
        modules.append("transformers.models.llama.modeling_llama")
    _FORKS.set_forkserver_preload([*modules, *_LIBRARIES])


def started(arguments, outputs=()):
    """`outputs` are files for standard output and standard error."""
    process = _Process(target=_run, args=([*map(str, arguments)], dict(os.environ), outputs))
    process.start()
    return process


class _Process(_FORKS.Process):
    """It also has the two methods of `subprocess.Popen` that tell how it ended."""

    def poll(self):
        return self.exitcode

    def wait(self, timeout=None):
        self.join(timeout)
        return self.exitcode


def _run(arguments, environment, outputs):
    gc.freeze()  # a collection would touch, and so copy, every page of the parent
    from avatar_engine.cli.main import main

    os.environ.clear()
    os.environ.update(environment)
    for number, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), number)
    sys.argv = ["avatar", *arguments]
    main()
