"""The process around a command: signals, warnings, and errors as exit statuses."""

import errno
import logging
import os
import signal
import sys

from avatar_engine.cli.app import app


def main() -> None:
    """Exit status: 0 done, 1 failure, 2 bad input, 130 interrupted."""
    handler = logging.StreamHandler()
    handler.emit = lambda record: _say(record.getMessage())  # type: ignore[method-assign]
    logging.getLogger("avatar_engine").addHandler(handler)
    for stream in (sys.stdout, sys.stderr):
        if reconfigure := getattr(stream, "reconfigure", None):
            reconfigure(errors="replace")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(prog_name="avatar")
    except (KeyboardInterrupt, SystemExit) as ended:
        if getattr(ended, "code", 130) != 130:
            raise
        # All is saved by now. An orderly exit would abort any thread that is still inside torch.
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        os._exit(130)
    except Exception as error:
        from avatar_engine.core.errors import AvatarError, InputError

        expected = isinstance(error, AvatarError | OSError | MemoryError)
        if os.environ.get("AVATAR_DEBUG") or not expected:
            raise
        full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        message = f"{error}. Free some disk space and try again." if full else str(error)
        if isinstance(error, MemoryError):
            message = (
                "out of memory. Free some, or give large tables as Parquet, which is streamed."
            )
        _say(f"error: {message}")
        sys.exit(2 if isinstance(error, InputError) else 1)


def _say(message: str) -> None:
    from avatar_engine.models import keys
    from avatar_engine.report.terminal import plain

    print(plain(keys.scrub(message)).plain, file=sys.stderr)
