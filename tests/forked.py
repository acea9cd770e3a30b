"""Commands in processes that are forked from one that has done the slow imports."""

import gc
import multiprocessing
import os
import sys
from pathlib import Path

_FORKS = multiprocessing.get_context("forkserver")
_PACKAGE = Path(__file__).parent.parent / "avatar_engine"
_ALWAYS = ("cli/[!_]*.py", "runs/[!_]*.py", "api.py", "serving/app.py")
_FOR_TRAINING = ("train/[!_]*.py", "models/local/hf.py")


def preload(training):
    """Choose the imports, before the first command. Those for `training` take ten seconds."""
    others = ["pytest", "httpx2", "pandas", "uvicorn"]
    patterns = _ALWAYS
    if training:
        others.append("transformers.models.llama.modeling_llama")
        patterns += _FOR_TRAINING
    files = (file for pattern in patterns for file in sorted(_PACKAGE.glob(pattern)))
    own = [".".join(file.relative_to(_PACKAGE.parent).with_suffix("").parts) for file in files]
    _FORKS.set_forkserver_preload([*own, *others])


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
