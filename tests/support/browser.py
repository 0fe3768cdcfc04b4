"""Headless Chromium on its software adapter, with a folder that it can fetch from."""

import base64
import shutil
import tempfile
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from pathlib import Path

import numpy as np

import refuse
from tests.support import ROOT

FLAGS = ["--enable-unsafe-webgpu", "--disable-gpu"]

# Arrays travel as base64, in any nest. The arguments come back too, as they may have changed.
CALL = """async ([file, args]) => {
  const { load } = await import("./refuse.js");
  const map = (x, f) => Array.isArray(x) ? x.map((item) => map(item, f))
    : x?.shape ? f(x) : x?.constructor === Object
    ? Object.fromEntries(Object.entries(x).map(([key, item]) => [key, map(item, f)])) : x;
  const given = map(args, (x) => {
    return { shape: x.shape, data: new window[x.kind](Uint8Array.fromBase64(x.data).buffer) };
  });
  const fn = await ((window.loaded ??= {})[file] ??= load(file));
  const back = (x) => ({ ...x, data: new Uint8Array(x.data.buffer).toBase64() });
  return map([await fn(...given), given], back);
}"""


def find_chromium():
    return shutil.which("chromium") or shutil.which("chromium-browser")


class _Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *args):
        pass


def _sent(x):
    if isinstance(x, dict):
        return {key: _sent(item) for key, item in x.items()}
    if not isinstance(x, np.ndarray):
        return list(map(_sent, x)) if isinstance(x, list | tuple) else x
    kind = "Int" if x.dtype.kind == "i" else "Uint"
    kind = "Float" if x.dtype in (np.float32, np.float64) else "Big" * (x.itemsize == 8) + kind
    data = base64.b64encode(x.tobytes()).decode()
    return {"shape": list(x.shape), "kind": f"{kind}{8 * x.itemsize}Array", "data": data}


def _received(x):
    if isinstance(x, dict) and "shape" in x:
        return np.frombuffer(base64.b64decode(x["data"]), x["dtype"]).reshape(x["shape"])
    if isinstance(x, dict):
        return {key: _received(item) for key, item in x.items()}
    return list(map(_received, x)) if isinstance(x, list) else x


class Browser:
    def __init__(self, page, folder, url):
        self.page, self.folder, self.url, self._files = page, folder, url, count()

    def export(self, fn, *specs):
        file = f"{next(self._files)}.refuse"
        fn = fn if hasattr(fn, "export") else refuse.jit(fn)
        fn.export(self.folder / file, *specs, arch="webgpu")
        return file

    def call(self, file, *args):
        """Arrays that the function writes into change here too."""
        results, after = self.page.evaluate(CALL, [file, _sent(args)])
        for array, sent in zip(args, after, strict=True):
            if isinstance(array, np.ndarray) and array.flags.writeable:
                array[...] = _received({**sent, "dtype": array.dtype})
        return _received(results)

    def run(self, fn, *args):
        specs = [refuse.Spec(x.shape, x.dtype) if isinstance(x, np.ndarray) else x for x in args]
        return self.call(self.export(fn, *specs), *args)


@contextmanager
def open_browser():
    from playwright.sync_api import sync_playwright

    with tempfile.TemporaryDirectory() as name, sync_playwright() as playwright:
        folder = Path(name)
        shutil.copy(ROOT / "refuse" / "refuse.js", folder)
        (folder / "blank.html").write_text("<!doctype html><link rel=icon href=data:,>")
        with ThreadingHTTPServer(("127.0.0.1", 0), partial(_Quiet, directory=name)) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            chromium = playwright.chromium.launch(executable_path=find_chromium(), args=FLAGS)
            page = chromium.new_page()
            url = f"http://127.0.0.1:{server.server_port}"
            page.goto(f"{url}/blank.html")
            yield Browser(page, folder, url)
            server.shutdown()
