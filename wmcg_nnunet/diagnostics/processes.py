"""Runs the commands that are installed in this Python environment, such as nnU-Net's."""

import os
import subprocess
import sysconfig
from collections import deque
from collections.abc import Generator, Mapping

import psutil

from wmcg_nnunet.errors import InputError

FAILURE_LINE_COUNT = 30


def stream_command_output(
    *command: object, environment: Mapping[str, str] = {}, core_count: int | None = None
) -> Generator[str, None, None]:
    """Yield the command's output line by line. Closing the iterator early terminates the command."""
    search_path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    variables = {**os.environ, "PATH": search_path, "PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8", **environment}
    last_lines: deque[str] = deque(maxlen=FAILURE_LINE_COUNT)
    with subprocess.Popen(
        list(map(str, command)),
        env=variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    ) as process:
        if core_count:
            psutil.Process(process.pid).cpu_affinity(psutil.Process().cpu_affinity()[:core_count])
        try:
            for line in process.stdout or ():
                last_lines.append(line)
                yield line
        except GeneratorExit:
            process.terminate()
            process.communicate()
            raise
    if process.returncode:
        raise InputError(f"{command[0]} failed. Its output ended with:\n{''.join(last_lines)}")


def run_command(*command: object, environment: Mapping[str, str] = {}, core_count: int | None = None) -> str:
    return "".join(stream_command_output(*command, environment=environment, core_count=core_count))
