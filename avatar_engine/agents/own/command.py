"""A user's agent as a command, in any language. The gateway swaps its prompts on their way."""

import atexit
import logging
import os
import shlex
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from avatar_engine.agents.own import discovery
from avatar_engine.agents.own.actor import OwnAgent
from avatar_engine.agents.own.episode import AgentError, Turn
from avatar_engine.core import images
from avatar_engine.core.errors import InputError
from avatar_engine.core.policy import SOURCES, TEXTS, Policy, Source
from avatar_engine.core.tokens import shorten
from avatar_engine.core.trajectory import Trajectory
from avatar_engine.data.task import Task
from avatar_engine.gateway.chat_api import Asked
from avatar_engine.gateway.server import LLM
from avatar_engine.models import keys
from avatar_engine.models.endpoint import Endpoint
from avatar_engine.optimizer.actor import Context

log = logging.getLogger(__name__)

MAX_OUTPUT, MAX_ERRORS = 1_000_000, 50_000_000
"""In bytes, of standard output and of standard error."""
IMAGE_VARIABLE = "AVATAR_IMAGE"
_POLL_SECONDS = 0.02
_ERRORS_SHOWN = 600

_running: set[subprocess.Popen[bytes]] = set()


class CommandAgent(OwnAgent):
    name = "agent-command"
    uses_gateway, is_given_texts = True, False

    def __init__(self, sources: Sequence[Source], context: Context) -> None:
        super().__init__(context, sources)
        self._arguments = shlex.split(context.settings.agent_command or "")
        self._has_warned = False
        self._folder = Path(context.settings.agent_folder or ".").absolute()
        if not self._folder.is_dir():
            raise InputError(
                f"the agent's command ran in {self._folder}, which is gone. Give --agent-command "
                "again, from the folder that it runs in."
            )

    def code(self) -> Sequence[Callable[..., Any] | Path]:
        return list(files_named(self._arguments, self._folder).values())

    def needs(self, policy: Policy) -> list[str]:
        command = portable(shlex.join(self._arguments), self._folder)
        return [f"what the command `{command}` runs and imports"]

    def check(self, task: Task) -> None:
        super().check(task)
        if task.environment_tools:
            raise InputError(
                "a command cannot call the tools of this task's environment. Give the agent as a "
                "function: agent(example, texts, llm, environment)."
            )

    def swap(self, policy: Policy, asked: Asked) -> Asked:
        is_new = policy[SOURCES] and not (self._has_warned or self._watched is not None)
        if is_new and (prompt := discovery.unknown_prompt(policy[SOURCES], asked)):
            self._has_warned = True
            message = "The agent sent a prompt that is none of its texts, so it stays as it is: %r"
            log.warning(message, shorten(keys.scrub(prompt), 100))
        return discovery.swapped(policy[SOURCES], policy[TEXTS], asked)

    def act(self, policy: Policy, turn: Turn) -> Trajectory:
        """Its streams are files, so that it never waits for them to be read."""
        example, llm = turn.example, turn.llm
        assert llm is not None
        with ExitStack() as stack:
            query, output, errors = (
                stack.enter_context(tempfile.TemporaryFile()) for _ in range(3)
            )
            query.write(example.prompt.encode("utf-8", "replace"))
            query.seek(0)
            variables = _environment(llm, self.context.models.endpoints)
            variables.pop(IMAGE_VARIABLE, None)
            if image := example.image:
                if images.is_inline(image):
                    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                    image = str(folder / images.write_image(image, folder))
                variables[IMAGE_VARIABLE] = image
            with self._started(variables, query, output, errors) as process:
                while _is_running(process) and not _flood(output, errors):
                    if turn.is_over():
                        break
            if flood := _flood(output, errors):
                raise AgentError(flood)
            if process.returncode:
                said = _text(errors, max(0, _size(errors) - _ERRORS_SHOWN))
                raise AgentError(f"the command ended with status {process.returncode}: {said}")
            answer = _text(output)
        if self.ranks:
            return Trajectory(ids=tuple(filter(None, map(str.strip, answer.splitlines()))))
        return Trajectory(answer=answer, reply=answer)

    @contextmanager
    def _started(
        self, variables: Mapping[str, str], query: IO[bytes], output: IO[bytes], errors: IO[bytes]
    ) -> Iterator[subprocess.Popen[bytes]]:
        try:
            process = subprocess.Popen(
                self._arguments,
                stdin=query,
                stdout=output,
                stderr=errors,
                cwd=self._folder,
                env=variables,
                start_new_session=True,
            )
        except OSError as error:
            raise InputError(
                f"cannot run {self._arguments[0]!r} in {self._folder}: {error.strerror}. The "
                "command has no shell, so it must open with a program, as `node agent.js` does."
            ) from None
        _running.add(process)
        try:
            yield process
        finally:
            _end(process)


def files_named(arguments: Sequence[str], folder: Path) -> dict[str, Path]:
    """The files of its folder that a command names, such as its script."""
    places = (Path(os.path.normpath(folder / each)) for each in arguments)
    inside = (place.relative_to(folder) for place in places if folder in place.parents)
    return {
        place.as_posix(): folder / place
        for place in inside
        if os.path.isfile(folder / place) and not (folder / place).is_symlink()  # noqa: PTH113
    }


def portable(command: str, folder: Path) -> str:
    """The command as it is to run among copies of the files that it names.

    A program that is not copied, such as a virtual environment's, is looked for on the PATH.
    """

    def relative(word: str) -> str:
        path = Path(word)
        return f"./{path.relative_to(folder)}" if folder in path.parents else word

    program, *others = map(relative, shlex.split(command))
    is_copied = files_named([program], folder) and "/." not in f"/{os.path.normpath(program)}"
    is_found = is_copied or Path(program).is_absolute()
    return shlex.join([program if is_found else Path(program).name, *others])


def _environment(llm: LLM, endpoints: Mapping[str, Endpoint]) -> dict[str, str]:
    """The user's own, without the models' keys under any name."""
    names = {"OPENAI_API_KEY", *(endpoint.api_key_env for endpoint in endpoints.values())}
    providers = (e.name.partition("/")[0] for e in endpoints.values() if e.kind == "dspy")
    names |= {f"{provider.upper()}_API_KEY" for provider in providers}
    hidden = {os.environ.get(name or "", "").strip() for name in names} - {""}
    kept = {
        name: value
        for name, value in os.environ.items()
        if name not in names and not any(len(key) > 11 and key in value for key in hidden)
    }
    direct = ",".join(filter(None, [kept.get("no_proxy") or kept.get("NO_PROXY"), "127.0.0.1"]))
    usual = {"PYTHONIOENCODING": "utf-8", "OPENAI_AGENTS_DISABLE_TRACING": "1"}
    gateway = dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), llm.base_url)
    return (
        usual
        | kept
        | gateway
        | {"OPENAI_API_KEY": llm.api_key, "NO_PROXY": direct, "no_proxy": direct}
    )


def _is_running(process: subprocess.Popen[bytes]) -> bool:
    try:
        process.wait(_POLL_SECONDS)
    except subprocess.TimeoutExpired:
        return True
    return False


def _flood(output: IO[bytes], errors: IO[bytes]) -> str | None:
    for name, file, most in (("output", output, MAX_OUTPUT), ("error", errors, MAX_ERRORS)):
        if _size(file) > most:
            return f"the command wrote more than {most:,} bytes to its standard {name}"
    return None


def _size(file: IO[bytes]) -> int:
    return os.fstat(file.fileno()).st_size


def _text(file: IO[bytes], start: int = 0) -> str:
    file.seek(start)
    return file.read().decode("utf-8-sig", "replace").strip()


def _end(process: subprocess.Popen[bytes]) -> None:
    """With whatever it has started."""
    if hasattr(os, "killpg"):
        with suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.wait()
    _running.discard(process)


@atexit.register
def _end_all() -> None:
    """In a session of their own, commands do not hear Ctrl-C."""
    for process in list(_running):
        _end(process)
