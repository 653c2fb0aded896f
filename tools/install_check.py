"""Install jetfold as a user would, outside the checkout, and run its main job.

One new environment gets a built wheel, and another the last commit by its git URL.
"""

import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MAIN_JOB = """bench --model-filter pinn_hessian_tanh --backward --backend-filter jetfold
--num-iters 1 --output run.json"""
VERDICT = """
import json, pathlib, sys, jetfold
package = pathlib.Path(jetfold.__file__).parent
assert package.is_relative_to(sys.prefix) and (package / "py.typed").exists(), package
statuses = {cell["backend"]: cell["status"] for cell in json.load(open("run.json"))["cells"]}
assert statuses == {"jetfold": "ok"}, statuses
"""


def check(requirement: str) -> None:
    print(f"Installing {requirement}", flush=True)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        venv.create(folder / "env", with_pip=True)
        python, jetfold = folder / "env/bin/python", folder / "env/bin/jetfold"
        for command in (
            [python, "-m", "pip", "install", "-q", "-c", ROOT / "constraints.txt", requirement],
            [jetfold, *MAIN_JOB.split()],
            [python, "-c", VERDICT],
        ):
            subprocess.run(command, cwd=folder, check=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as dist:
        subprocess.run([sys.executable, "-m", "build", "-q", "--outdir", dist, ROOT], check=True)
        (wheel,) = Path(dist).glob("*.whl")
        check(str(wheel))
    check(f"git+{ROOT.as_uri()}")
    print("Both installs ran the main job.")


if __name__ == "__main__":
    main()
