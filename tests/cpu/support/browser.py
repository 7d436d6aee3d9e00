"""Drives a headless Chromium through its DevTools pipe, which needs no driver and opens no port."""

import base64
import itertools
import json
import os
import select
import shutil
import subprocess
from pathlib import Path

CHROMIUM = shutil.which("chromium")
_FLAGS = [
    "--headless",
    "--remote-debugging-pipe",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--no-proxy-server",
]
_KEY_CODES = {"Tab": 9, "Enter": 13, "End": 35, "Home": 36, "ArrowLeft": 37, "ArrowRight": 39, "ArrowDown": 40}


class Browser:
    """One tab, offline. `events` has what it has reported since the last `open`."""

    def __init__(self, profile):
        assert CHROMIUM, "chromium is not on PATH: see CONTRIBUTING.md"
        flags = [*_FLAGS, f"--user-data-dir={profile}", *["--no-sandbox"] * (os.geteuid() == 0)]
        # Chromium reads commands from descriptor 3 and answers on 4.
        command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", CHROMIUM, *flags, "about:blank"]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        self._ids, self._unread, self._session, self.events = itertools.count(1), b"", {}, []
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.call(f"{domain}.enable")
        self.call(
            "Network.emulateNetworkConditions", offline=True, latency=0, downloadThroughput=-1, uploadThroughput=-1
        )
        self.call("Emulation.setFocusEmulationEnabled", enabled=True)

    def _receive(self):
        while b"\0" not in self._unread:
            assert select.select([self._process.stdout], [], [], 300)[0], "Chromium does not answer"
            more = self._process.stdout.read(2**20)
            assert more, "Chromium has ended"
            self._unread += more
        message, _, self._unread = self._unread.partition(b"\0")
        if "id" not in (message := json.loads(message)):
            self.events.append(message)
        return message

    def call(self, method, /, **params):
        number = next(self._ids)
        message = {"id": number, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        while (answer := self._receive()).get("id") != number:
            pass
        assert "error" not in answer, answer
        return answer["result"]

    def open(self, path, phone=False):
        self.resize(*((390, 844) if phone else (1300, 900)), phone)
        self.events.clear()
        self.call("Page.navigate", url=Path(path).absolute().as_uri())
        while not self.reported("Page.loadEventFired"):
            self._receive()

    def reported(self, *methods):
        return [event["params"] for event in self.events if event["method"] in methods]

    def evaluate(self, expression):
        answer = self.call("Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def texts(self, selector):
        return self.evaluate(f"[...document.querySelectorAll({json.dumps(selector)})].map(node => node.textContent)")

    def choose(self, name, text):
        """Picks a menu's option, or types into a field."""
        self.evaluate(
            f"""{{
                const field = document.querySelector("[name={name}]");
                field.value = {json.dumps(text)};
                if (field.value !== {json.dumps(text)}) throw new Error("no such option");
                for (const kind of ["input", "change"]) field.dispatchEvent(new Event(kind));
            }}"""
        )

    def boxes(self, selector):
        """Where each match is in the window, in pixels."""
        return self.evaluate(
            f"[...document.querySelectorAll({json.dumps(selector)})].map(node => node.getBoundingClientRect().toJSON())"
        )

    def can_see(self, selector):
        """Whether the first match is in the window, with nothing over it and no box that clips it."""
        return self.evaluate(
            f"""{{
                const node = document.querySelector({json.dumps(selector)}), [box] = node.getClientRects();
                node.contains(document.elementFromPoint(box.left + box.width / 2, box.top + box.height / 2));
            }}"""
        )

    def _scroll_to(self, selector, across):
        self.evaluate(f"document.querySelector({json.dumps(selector)}).scrollIntoView({{block: 'nearest'}})")
        box = self.boxes(selector)[0]
        return {"x": box["left"] + across * box["width"], "y": box["top"] + box["height"] / 2}

    def point(self, selector, across=0.5):
        self.call("Input.dispatchMouseEvent", type="mouseMoved", **self._scroll_to(selector, across))

    def tap(self, selector, across=0.5):
        self.call("Input.dispatchTouchEvent", type="touchStart", touchPoints=[self._scroll_to(selector, across)])
        self.call("Input.dispatchTouchEvent", type="touchEnd", touchPoints=[])
        self.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")

    def press(self, *keys):
        for key in keys:
            for kind in ("keyDown", "keyUp"):
                self.call("Input.dispatchKeyEvent", type=kind, key=key, windowsVirtualKeyCode=_KEY_CODES[key])

    def resize(self, width, height, phone=False):
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=1, mobile=phone)
        self.call("Emulation.setTouchEmulationEnabled", enabled=phone)

    def screenshot(self, path):
        Path(path).write_bytes(base64.b64decode(self.call("Page.captureScreenshot")["data"]))

    def close(self):
        self._process.stdin.close()  # Chromium ends with its pipe.
        try:
            self._process.wait(30)
        finally:
            self._process.kill()
            self._process.stdout.close()
