"""Two gloo ranks on loopback, which compile the same program into one empty cache at once."""

import os
import subprocess
import sys
from pathlib import Path


def test_ddp_gradients_equal_those_of_one_process(tmp_path):
    environment = {
        **os.environ,
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache"),
    }
    command = [sys.executable, Path(__file__).with_name("ranks.py"), tmp_path / "store"]
    ranks = [
        subprocess.Popen([*command, rank, "2"], env=environment, stdout=subprocess.PIPE, text=True)
        for rank in "01"
    ]
    try:
        outputs = [process.communicate(timeout=600)[0] for process in ranks]
    finally:
        for process in ranks:
            process.kill()
    assert [process.returncode for process in ranks] == [0, 0]
    assert outputs == ["jit=False: equal\njit=True: equal\n"] * 2
    assert any((tmp_path / "cache").rglob("*.so"))
