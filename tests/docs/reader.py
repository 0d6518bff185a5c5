"""A Reader follows one page of the manual as a user would, with one Python session, one shell and one server."""

import contextlib
import io
import multiprocessing
import os
import re
import shlex
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

from tests.docs.blocks import words_of

_TIMEOUT_S = 1800
_DOCUMENTED_ADDRESS = re.compile(r"(localhost|127\.0\.0\.1):8000")
_KEY_VARIABLES = ("COMPILE_ENGINE_API_KEY", "VLLM_API_KEY", "LLAMA_API_KEY", "LLAMA_ARG_API_KEY_FILE")
_session_globals = {"__name__": "__main__"}


def _run_in_session(code):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        exec(code, _session_globals)
    return output.getvalue()


class Reader:
    """Code runs as it is written, except that the server gets a free port, which then stands in for 8000."""

    def __init__(self, folder):
        self._folder = folder
        self._exports = []
        self._server = None
        self._port = None
        spawn = multiprocessing.get_context("spawn")
        self._session = ProcessPoolExecutor(1, spawn, initializer=os.chdir, initargs=(folder,))
        self._environment = {name: value for name, value in os.environ.items() if name not in _KEY_VARIABLES}
        self._environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        # By default, curl exits with 0 after an HTTP error.
        self._environment["CURL_HOME"] = str(folder)
        (folder / ".curlrc").write_text('fail-with-body\nnoproxy = "*"\n')

    def run_python(self, code):
        return self._session.submit(_run_in_session, self._with_real_port(code)).result(_TIMEOUT_S)

    def run_command(self, command):
        command = self._with_real_port(command)
        words = words_of(command)
        if words[:2] == ["compile-engine", "serve"]:
            return self._start_server(words)
        process = self._shell(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        try:
            output, errors = process.communicate(timeout=_TIMEOUT_S)
        finally:
            process.kill()
        assert process.returncode == 0, f"{command}\n{output}\n{errors}"
        if words[0] == "export":
            self._exports.append(command)
        return output

    def close(self):
        self._session.shutdown()
        self._stop_server()

    def _shell(self, command, **streams):
        script = "\n".join([*self._exports, command])
        arguments = ["bash", "-e", "-o", "pipefail", "-c", script]
        return subprocess.Popen(arguments, cwd=self._folder, env=self._environment, stdin=subprocess.DEVNULL, **streams)

    def _with_real_port(self, code):
        if not _DOCUMENTED_ADDRESS.search(code):
            return code
        assert self._port, f"The page has started no server for: {code}"
        return _DOCUMENTED_ADDRESS.sub(rf"\1:{self._port}", code)

    def _start_server(self, words):
        self._stop_server()
        log = self._folder / "server.log"
        with log.open("w") as stream:
            self._server = self._shell(f"exec {shlex.join(words)} --port 0", stderr=stream)
        deadline = time.monotonic() + _TIMEOUT_S
        while not (address := re.search(r"at http://127\.0\.0\.1:(\d+)/v1", log.read_text())):
            assert self._server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        self._port = address[1]
        with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{self._port}/health") as response:
            assert response.status == 200
        return log.read_text()

    def _stop_server(self):
        if self._server:
            self._server.terminate()
            self._server.wait(_TIMEOUT_S)
        self._server = None
        self._port = None
