"""Drives the console in Chromium."""

import re
import subprocess
import sys
from urllib.parse import quote

from playwright.sync_api import expect

from support.server import environment

KEY = "open-sesame"

expect.set_options(timeout=30_000)


class Console:
    def __init__(self, page):
        self.page = page
        self.result, self.outcome = page.locator("#result"), page.locator("#outcome")
        self.urls, self.faults = [], []
        page.on("request", lambda request: self.urls.append(request.url))
        page.on("pageerror", lambda error: self.faults.append(str(error)))
        page.on("console", self._note)

    def _note(self, message):
        # The browser logs each failed request, and some tests want one. The server must have all the page's own files,
        # but the browser may ask for one, such as the icon, after the test has stopped its server.
        is_failed_request = message.text.startswith("Failed to load resource")
        is_missing_file = "/files/" in message.location["url"] and "responded with a status" in message.text
        if message.type in ("error", "warning") and (is_missing_file or not is_failed_request):
            self.faults.append(f"{message.text} ({message.location['url']})")

    def open(self, address, model=""):
        self.base = f"http://{address}/"
        self.page.goto(f"{self.base}#{quote(model, safe='')}")

    def field(self, name):
        return self.page.locator("#fields").get_by_label(name, exact=True)

    def press(self, name):
        self.page.get_by_role("button", name=name, exact=True).click()

    def run(self, status=200):
        self.press("Run")
        expect(self.outcome).to_have_text(re.compile(rf"^{status} · [\d.]+ m?s"))

    def output(self, name):
        return self.result.locator(".output", has=self.page.get_by_role("heading", name=name, exact=True))

    def choose(self, view):
        self.page.locator("#methods").get_by_text(view).click()

    def log_in(self, key):
        self.page.get_by_label("API key").fill(key)
        self.page.keyboard.press("Enter")

    def fits_screen(self):
        return self.page.evaluate("document.documentElement.scrollWidth <= innerWidth")

    def figure(self, series):
        return self.page.locator(f"[data-series={series}]")

    def run_copies(self, folder=None, **variables):
        """What the copied curl and the copied Python print."""
        printed = []
        for language, interpreter in (("curl", "sh"), ("Python", sys.executable)):
            self.page.locator("#languages").get_by_text(language).click()
            self.page.locator("#copy").click()
            code = self.page.evaluate("navigator.clipboard.readText()")
            assert KEY not in code
            command, env = [interpreter, "-c", code], environment(**variables)
            ended = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, check=False)
            assert ended.returncode == 0, f"{code}\n{ended.stderr}"
            printed.append(ended.stdout)
        return printed
