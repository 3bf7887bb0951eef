"""The example page in headless Chromium, against PyTorch."""

import functools
import http.server
import json
import shutil
import subprocess
import threading
from pathlib import Path

import pytest
from consumer_kit import CHAT, MINILM, SMOLLM2, TEXTS, assert_close, chat_reply

HERE = Path(__file__).parent
PRECISIONS = "fp32,fp16,int8,int4"


@pytest.fixture
def page(tmp_path):
    shutil.copy(HERE.parents[1] / "examples/web/index.html", tmp_path)
    (tmp_path / "models").mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()

        def submit(task, folder, **fields):
            (tmp_path / "models" / folder.name).symlink_to(folder)
            request = {
                "browser": shutil.which("chromium"),
                "url": f"http://127.0.0.1:{server.server_port}/",
                "fields": {"task": task, "folder": folder.name, **fields},
            }
            command = ["node", HERE / "run_page.mjs", json.dumps(request)]
            shown = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
            assert shown["state"] == "done", shown["text"]
            return shown["text"]

        yield submit
        server.shutdown()


@pytest.mark.parametrize("device", [pytest.param("wasm", marks=pytest.mark.quick), "webgpu"])
def test_minilm(page, exported, device):
    from sentence_transformers import SentenceTransformer

    folder = exported(MINILM, target="web", precision=PRECISIONS)
    text = " ".join(TEXTS * 2)  # long enough for the kernels that WebGPU has for long texts
    shown = page("feature-extraction", folder, device=device, text=text)
    assert_close([*map(float, shown.split())], SentenceTransformer(MINILM).encode(text))


@pytest.mark.quick
def test_int4_in_webassembly(page, exported, tiny_decoder):
    """The build for browsers lacks some operators for integers that the one for Node has."""
    folder = exported(tiny_decoder, target="web", precision="int4")
    assert page("text-generation", folder, text=CHAT[0]["content"], tokens="2")


@pytest.mark.parametrize("device", ["wasm", "webgpu"])
def test_a_decoder(page, exported, tiny_decoder, device):
    folder = exported(tiny_decoder, target="web", precision=PRECISIONS)
    shown = page("text-generation", folder, device=device, text=CHAT[0]["content"], tokens="6")
    assert shown == chat_reply(tiny_decoder, 6)


def test_smollm2_at_int4(page, exported):
    folder = exported(SMOLLM2, target="web", precision="int4")
    shown = page("text-generation", folder, text=CHAT[0]["content"], tokens="7")
    assert shown == chat_reply(SMOLLM2, 7) == "The capital of France is Paris."
