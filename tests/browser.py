"""Reading a page in headless Chromium."""

import html
import json
import os
import re
import subprocess

from tests.environment import require_tool


def chromium(profile):
    """The command, but for the page."""
    flags = ["--headless", "--disable-gpu", "--no-first-run", "--disable-quic", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update", "--window-size=1200,900"]
    flags += [f"--user-data-dir={profile}", *["--no-sandbox"] * (os.geteuid() == 0)]
    return [require_tool("chromium"), *flags]


def read_in_browser(path, reader):
    """What `reader`, a script that is added to the page, leaves in its title as JSON."""
    copy = path.with_name("read.html")
    copy.write_text(path.read_text(encoding="utf-8") + reader, encoding="utf-8")
    command = [*chromium(path.parent / "profile"), "--dump-dom", copy.as_uri()]
    done = subprocess.run(command, capture_output=True, timeout=300)
    title = re.search(r"<title>(.*?)</title>", done.stdout.decode(), re.DOTALL)
    assert title, done.stderr[-2000:]
    return json.loads(html.unescape(title[1]))
