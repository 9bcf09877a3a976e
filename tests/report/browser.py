"""Drives a headless Chromium with real clicks and keys, over its DevTools pipe."""

import itertools
import json
import os
import subprocess

_FLAGS = (
    *("--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--disable-quic", "--remote-debugging-pipe"),
)
_TWO_FRAMES = "new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"


class Browser:
    def __init__(self, folder):
        flags = [*_FLAGS, f"--user-data-dir={folder}", *["--no-sandbox"] * (os.geteuid() == 0)]
        # Chromium reads commands from descriptor 3, and answers on 4.
        command = ["sh", "-c", 'exec timeout 600 chromium "$@" 3<&0 4>&1 >/dev/null', "sh", *flags]
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL
        )
        self._ids, self._unread, self._session = itertools.count(1), b"", {}
        target = self._send("Target.createTarget", url="about:blank")
        self._session = self._send("Target.attachToTarget", **target, flatten=True)
        self._send("Page.enable")

    def close(self):
        self._session = {}
        with self._process:
            self._send("Browser.close")

    def open(self, path, width):
        screen = {"width": width, "height": 700, "deviceScaleFactor": 1, "mobile": False}
        self._send("Emulation.setDeviceMetricsOverride", **screen)
        self._send("Page.navigate", url=path.as_uri())
        self._receive(lambda message: message.get("method") == "Page.loadEventFired")

    def value(self, script):
        """In `script`, `all(selector)` lists the elements that are shown."""
        shown = "(s) => [...document.querySelectorAll(s)].filter((e) => e.checkVisibility())"
        expression = f"{{ const all = {shown}; {script} }}"
        options = {"returnByValue": True, "awaitPromise": True}
        answer = self._send("Runtime.evaluate", expression=expression, **options)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def texts(self, selector):
        return self.value(f"all({selector!r}).map((e) => e.innerText ?? e.textContent)")

    def scroll_to(self, selector):
        """Returns the middle of the first such element."""
        return self.value(f"""
            const element = all({selector!r})[0];
            element.scrollIntoView({{ block: "center" }});
            const box = element.getClientRects()[0];
            ({{ x: box.x + box.width / 2, y: box.y + box.height / 2 }})""")

    def click(self, selector):
        """Whatever lies on top gets the click."""
        place = self.scroll_to(selector)
        self.value(_TWO_FRAMES)
        for kind in ("mousePressed", "mouseReleased"):
            self._send("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **place)
        self.value(_TWO_FRAMES)

    def press(self, key):
        code = {"windowsVirtualKeyCode": 9} if key == "Tab" else {}  # What moves the focus.
        for kind in ("keyDown", "keyUp"):
            self._send("Input.dispatchKeyEvent", type=kind, key=key, **code)

    def back(self):
        self.value("new Promise((done) => { onpopstate = () => done(); history.back(); })")
        self.value(_TWO_FRAMES)

    def _send(self, method, **params):
        number = next(self._ids)
        message = {"id": number, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        self._process.stdin.flush()
        answer = self._receive(lambda message: message.get("id") == number)
        assert "error" not in answer, answer
        return answer["result"]

    def _receive(self, is_wanted):
        while True:
            while b"\0" not in self._unread:
                more = self._process.stdout.read1()
                assert more, "the browser has ended"
                self._unread += more
            text, _, self._unread = self._unread.partition(b"\0")
            if is_wanted(message := json.loads(text)):
                return message
