import os
import stat
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load, save_file

from verify_llama import InputError
from verify_llama.io import write_atomically


def write_tensor(path):
    with write_atomically(path) as partial:
        save_file({"x": np.arange(3)}, partial)


def test_fifo_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with os.fdopen(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_tensor(tmp_path / "pipe")
        assert (tmp_path / "pipe").is_fifo() and load(reader.read())["x"].tolist() == [0, 1, 2]


def test_new_file_follows_the_umask_and_a_replaced_file_keeps_its_mode(tmp_path):
    (tmp_path / "plain").touch()
    (tmp_path / "private").touch(0o640)
    for name in ("new", "private"):
        write_tensor(tmp_path / name)
    modes = {file.name: stat.S_IMODE(file.stat().st_mode) for file in tmp_path.iterdir()}
    assert modes == {"plain": modes["plain"], "new": modes["plain"], "private": 0o640}


def test_existing_directory_keeps_its_inode(tmp_path):
    inode = tmp_path.stat().st_ino
    with write_atomically(tmp_path) as partial:
        (partial / "case").mkdir(parents=True)
    assert tmp_path.stat().st_ino == inode and [entry.name for entry in tmp_path.iterdir()] == ["case"]


def test_full_disk_keeps_the_previous_file(tmp_path):
    (tmp_path / "report").write_text("previous")
    with pytest.raises(InputError, match="No space left"), write_atomically(tmp_path / "report") as partial:
        partial.write_text("incomplete")
        raise OSError(28, "No space left on device")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["previous"]


def test_closed_stdout_changes_neither_status_nor_report(shared_model, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "verify_llama", "diff", shared_model, shared_model, "--json=~/report.json"]
    environment = os.environ | {"HOME": str(tmp_path)}
    completed = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, env=environment)
    os.close(writer)
    assert completed.returncode == 0 and b"Error" not in completed.stderr and (tmp_path / "report.json").exists()
