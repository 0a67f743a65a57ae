"""The appliance's roles as real processes, which a test can stop, kill and freeze."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from appliance.launcher import process
from tests.paths import FIXTURES, ROOT
from tests.patience import PATIENCE_SECONDS
from tests.services import free_port
from tests.stack.clients import Api, Console, wait_for

ROOTS = {
    "MASKFALL_MODEL_ROOTS": f"{FIXTURES},{tempfile.gettempdir()}",
    "MASKFALL_STORAGE_ROOTS": tempfile.gettempdir(),
    "MASKFALL_BATCH_ROOTS": tempfile.gettempdir(),
}
# A worker's environment: it leaves a job that was routed to another, however slow that one is.
PATIENT = {"MASKFALL_HEAD_START_SECONDS": 600}
# A worker's prelude. While the file exists, a job of 200 passes lasts at least 20 s.
_BRAKE = """
import os, time
from inference.engine import Engine
def braked(engine, step=Engine.step):
    if engine.busy and os.path.exists({file!r}):
        time.sleep(0.1)
    return step(engine)
Engine.step = braked
"""


class Role:
    """One process. Its output goes to `log`, which a restart appends to."""

    def __init__(self, argv, env, log):
        self.name, self.argv, self.env, self.log = log.stem, argv, env, log
        self.brake = None
        self.start()

    def start(self):
        with self.log.open("ab") as log:
            self.process = process.spawn(self.argv, env=self.env, cwd=ROOT, stdout=log, stderr=log)

    def stop(self):
        """Sends SIGTERM, and returns the exit status."""
        self.process.terminate()
        return self.wait()

    def wait(self):
        return self.process.wait(PATIENCE_SECONDS)

    def kill(self):
        if self.process.poll() is None:
            process.kill(self.process)

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    @contextmanager
    def slowed(self):
        """For a worker with a brake: its jobs go on, too slowly to end behind the test's back."""
        self.brake.touch()
        try:
            yield
        finally:
            self.brake.unlink()

    def libraries(self):
        return Path(f"/proc/{self.process.pid}/maps").read_text()


class Stack:
    """A migrated, bootstrapped appliance with web running, no worker, and the starter disabled."""

    def __init__(self, database_url, redis_url, folder, **env):
        self.folder = folder
        self.roles = {}  # by name, the latest of each
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("MASKFALL_")}
        self.env = inherited | {
            "DJANGO_SETTINGS_MODULE": "appliance.settings",
            "DATABASE_URL": database_url,
            "REDIS_URL": redis_url,
            "MASKFALL_DATA_DIR": str(folder / "data"),
            "OMP_NUM_THREADS": "1",
            **ROOTS,
            **_as_text(env),
        }

    def __enter__(self):
        self.manage("migrate", "--skip-checks")  # web makes the same checks as it starts
        first_use = json.loads(self.manage("bootstrap").stdout)
        self.password, self.key = first_use["admin_password"], first_use["api_key"]
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.api = self.client(self.key)
        self.web = self.start("web", "web", "--port", str(port))
        self.wait_for_web()
        self.api.ok("PATCH", "/api/models/starter", {"enabled": False})
        return self

    def __exit__(self, *error):
        self.api.close()
        for role in self.roles.values():
            role.kill()

    def manage(self, *args, check=True, **env):
        """Runs a management command to its end."""
        done = subprocess.run(
            [sys.executable, "-m", "django", *args],
            env=self.env | _as_text(env),
            cwd=ROOT,
            capture_output=True,
            text=True,
            timeout=PATIENCE_SECONDS,
        )
        assert not (check and done.returncode), done.stdout + done.stderr
        return done

    def start(self, name, *args, prelude="", **env):
        """Starts a management command. `prelude` is Python that runs first, to plant a fault."""
        main = f"{prelude}\nimport runpy; runpy.run_module('django', run_name='__main__')"
        argv = [sys.executable, "-c", main, *args]
        self.roles[name] = Role(argv, self.env | _as_text(env), self.folder / f"{name}.log")
        return self.roles[name]

    def start_worker(self, name, *, brake=False, prelude="", **env):
        """Returns at once; `api.wait_ready` waits for a model. With `brake` it can be `slowed`."""
        file = self.folder / f"{name}.brake" if brake else None
        if brake:
            prelude += _BRAKE.format(file=str(file))
        worker = self.start(
            name, "worker", "--device", "cpu", "--name", name, prelude=prelude, **env
        )
        worker.brake = file
        return worker

    @contextmanager
    def another_web(self, name, **env):
        """Runs a further web process with these settings, and yields its URL."""
        port = free_port()
        web, url = self.start(name, "web", "--port", str(port), **env), f"http://127.0.0.1:{port}"
        try:
            _wait_for_web(web, url)
            yield url
        finally:
            web.kill()

    def wait_for_web(self):
        _wait_for_web(self.web, self.url)

    def client(self, key):
        return Api(self.url, key)

    def console(self, username, password):
        return Console(self.url, username, password)


def _wait_for_web(web, url):
    def answers():
        assert web.process.poll() is None, web.log.read_text()
        with suppress(httpx.TransportError):
            return client.get("/healthz").is_success

    with Api(url, None) as client:
        wait_for(answers)


def _as_text(env):
    return {name: str(value) for name, value in env.items()}
