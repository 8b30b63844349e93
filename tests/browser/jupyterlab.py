"""A real JupyterLab on this machine's loopback address."""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import time

from playwright.sync_api import expect

SETTINGS = {
    "notebook-extension/tracker": {"windowingMode": "none"},  # else cells out of sight do not exist
    "apputils-extension/notification": {"fetchNews": "false"},
}


@contextlib.contextmanager
def serve(folder, home, *arguments):
    """Yields a function from a notebook's name to its address."""
    for plugin, values in SETTINGS.items():
        path = home / "settings" / "@jupyterlab" / f"{plugin}.jupyterlab-settings"
        path.parent.mkdir(parents=True)
        path.write_text(json.dumps(values))
    token = secrets.token_hex()
    folders = {
        "JUPYTERLAB_SETTINGS_DIR": "settings",
        "JUPYTERLAB_WORKSPACES_DIR": "spaces",
        "JUPYTER_RUNTIME_DIR": "run",
    }
    environment = os.environ | {name: str(home / each) for name, each in folders.items()}
    command = [
        *(sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1"),
        *("--expose-app-in-browser", "--LabApp.extension_manager=readonly"),
        f"--IdentityProvider.token={token}",
        *arguments,
    ]
    server = subprocess.Popen(command, cwd=folder, env=environment, stderr=subprocess.DEVNULL)
    try:
        for _ in range(600):
            if list(home.glob("run/jpserver-*-open.html")):
                break
            time.sleep(0.1)
        url = json.loads(next(home.glob("run/jpserver-*.json")).read_text())["url"]
        yield lambda name: f"{url}lab/tree/{name}?token={token}"
    finally:
        server.terminate()
        server.wait(30)


def run_all(page, address):
    page.goto(address)
    expect(page.get_by_text("| Idle")).to_be_visible(timeout=60_000)
    assert page.evaluate("jupyterapp.commands.execute('notebook:run-all-cells')")
    expect(page.get_by_text("Not yet.").last).to_be_attached()
    # Else the output after each question stays hidden.
    expect(page.locator(".bt-waiting")).to_have_count(
        page.locator(".bt-copy [data-kind=question]").count()
    )
    page.locator(".bt-waiting").evaluate_all("(all) => all.forEach((each) => each.open = true)")
