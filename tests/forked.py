"""Commands in processes that are forked from one that has done the slow imports."""

import multiprocessing
import os
import sys

_FORKS = multiprocessing.get_context("forkserver")
_OWN = (
    "cli.commands",
    "runs.jobs",
    "runs.loaded",
    "runs.bench",
    "train.cycle",
    "serving.app",
)
_OTHERS = ("pytest", "httpx2", "pandas", "transformers.models.llama.modeling_llama")
_FORKS.set_forkserver_preload([*(f"avatar_engine.{name}" for name in _OWN), *_OTHERS])


def started(arguments, outputs=()):
    """`outputs` are files for standard output and standard error."""
    process = _FORKS.Process(target=_run, args=([*map(str, arguments)], dict(os.environ), outputs))
    process.start()
    return process


def _run(arguments, environment, outputs):
    from avatar_engine.cli.main import main

    os.environ.clear()
    os.environ.update(environment)
    for number, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), number)
    sys.argv = ["avatar", *arguments]
    main()
