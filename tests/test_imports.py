"""Heavy libraries are imported only when they are needed. import-linter checks the layers, in `make lint`."""

import subprocess
import sys


def test_reference_needs_neither_torch_nor_transformers(shared_model, tmp_path):
    block = "import sys; sys.modules.update(torch=None, transformers=None, pytest=None, scipy=None)"
    command = [sys.executable, "-c", f"{block}; from verify_llama.cli import main; main()", "reference"]
    subprocess.run([*command, "--ckpt", shared_model, "--text", "Ships", "--out", tmp_path / "out"], check=True)
    assert (tmp_path / "out").exists()
