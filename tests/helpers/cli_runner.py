"""Running a command inside the test process, which saves the start-up time of a new one."""

import contextlib
import importlib
import io
import logging
import os
import subprocess
import sys
import warnings
from unittest import mock

from PIL import Image


def call_cli(name, *arguments, cwd=".", check=False):
    """Like `support.run_cli`, but it does not capture what native libraries print."""
    argv, stdout, stderr = [f"i2i-{name}", *map(str, arguments)], io.StringIO(), io.StringIO()
    logger = logging.getLogger("i2i")
    with contextlib.ExitStack() as stack:
        stack.callback(logger.setLevel, logger.level)
        for context in (
            contextlib.chdir(cwd),
            contextlib.redirect_stdout(stdout),
            contextlib.redirect_stderr(stderr),
            warnings.catch_warnings(),
            mock.patch.dict(os.environ),
            mock.patch.object(sys, "argv", argv),
            mock.patch.object(logger, "handlers", [logging.StreamHandler(stderr)]),
            mock.patch.object(Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS),
        ):
            stack.enter_context(context)
        status = 0
        try:
            importlib.import_module(f"i2i.cli.{name}").main()
        except SystemExit as error:
            status = error.code or 0
    if isinstance(status, str):  # the interpreter would print it
        print(status, file=stderr)
        status = 1
    assert not check or status == 0, stderr.getvalue()
    return subprocess.CompletedProcess(argv, status, stdout.getvalue(), stderr.getvalue())
