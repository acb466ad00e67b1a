"""`reeltrain ui` as a process of its own, on a free port of the loopback address."""

import subprocess
import time
from contextlib import contextmanager, suppress

import httpx
import psutil
from playwright.sync_api import Expect

from reeltrain.prepare.history import revising
from reeltrain.recipe.schema import Recipe
from reeltrain.runs.folder import RunFolder
from reeltrain.ui.jobs import all_jobs
from reeltrain.ui.server import create_app
from reeltrain.ui.workspace import Workspace
from tests.support.runs import COMMAND

PACE = 60
"""Milliseconds between two keys."""
expect = Expect()
expect.set_options(timeout=240_000)  # commands start beside other tests' processes


class Server:
    def __init__(self, root, *options):
        self.root, self.options = root, options
        self.start()

    def start(self):
        words = [*COMMAND, "ui", self.root, "--port", "0", *self.options]
        self.process = subprocess.Popen(list(map(str, words)), stdout=subprocess.PIPE, text=True)
        self.address = self.process.stdout.readline().strip()
        self.origin, _, self.token = self.address.partition("/?token=")
        self.client = httpx.Client(base_url=self.origin, trust_env=False, timeout=120)
        assert self.client.get(self.address).status_code == 200

    def kill(self):
        self.client.close()
        self.process.kill()
        self.process.communicate()

    def get(self, route, **query):
        return self.client.get(route, params=query)

    def post(self, route, **fields):
        return self.client.post(route, data=fields).json()

    @property
    def jobs(self):
        return all_jobs(Workspace(self.root))


class Client:
    """The page in this process, with no socket."""

    def __init__(self, root, *readable):
        self.root, self._client = root, create_app(Workspace(root, readable), "key", "127.0.0.1", [], 0).test_client()
        self.get("/data", token="key")

    def get(self, route, **query):
        return self._client.get(route, query_string=query).text

    def post(self, route, **fields):
        return self._client.post(route, data=fields).json


@contextmanager
def serving(root, *options):
    server = Server(root, *options)
    try:
        yield server
    finally:
        server.kill()
        for job in (job for job in server.jobs if job.status.is_live):
            with suppress(psutil.Error):
                psutil.Process(job.status.pid).kill()


def dataset_of(folder, *rows):
    with revising(folder) as revision:
        revision.rows += rows
    return folder


def stored_run(path, keys, saves=()):
    """A run's folder as the page reads it, with empty LoRA files."""
    (run := RunFolder(path)).mark()
    run.write_recipe(Recipe.from_dict({"model": {"name": "tiny"}} | keys).to_dict())
    run.loras.mkdir()
    for step in saves:
        run.lora_file(step).touch()
    return path


def until(condition):
    deadline = time.monotonic() + 240
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def visit(page, server, address):
    page.set_viewport_size({"width": 1280, "height": 800})
    page.goto(server.address)
    page.goto(server.origin + address)


def double_click(element):
    """Firefox's driver sends no click count, so on a busy machine its second click would be another first one."""
    page = element.page
    if page.context.browser.browser_type.name == "chromium":
        element.dblclick(delay=PACE)
        return
    element.scroll_into_view_if_needed()
    box = element.bounding_box()
    x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    page.mouse.click(x, y, delay=PACE)
    page.wait_for_timeout(PACE)
    page.evaluate(
        """([clientX, clientY]) => document.elementFromPoint(clientX, clientY).dispatchEvent(
          new MouseEvent("click", { clientX, clientY, detail: 2, bubbles: true, cancelable: true }))""",
        [x, y],
    )


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)
        time.sleep(PACE / 1000)


def retype(page, label, text):
    page.get_by_label(label, exact=True).click()
    press(page, "Control+a", *text, "Enter")


def click(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def agree(page):
    """Waits for the page's question, says yes, and returns the question."""
    expect(dialog := page.locator("#ask")).to_be_visible()
    question = dialog.inner_text()
    dialog.locator("[value=yes]").click()
    return question


def type_in(field, text):
    field.fill(text)
    field.blur()
