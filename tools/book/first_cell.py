# @title Set up: run this cell first
def _set_up(wheel: str, needs: dict[str, str]) -> None:
    import base64
    import importlib.metadata
    import importlib.util
    import io
    import os
    import subprocess
    import sys
    import tempfile
    import zipfile
    from pathlib import Path

    from packaging.requirements import Requirement

    def absent_needs(package: Requirement) -> list[Requirement]:
        found = map(Requirement, importlib.metadata.requires(package.name) or ())
        extras = [{"extra": each} for each in ("", *package.extras)]
        applying = (
            each for each in found if not each.marker or any(map(each.marker.evaluate, extras))
        )
        return [
            each for each in applying if not any(importlib.metadata.distributions(name=each.name))
        ]

    # pip's own resolver would upgrade what is installed, or give up where two packages disagree.
    # So each round adds only packages that are absent.
    missing = [Requirement(needs[each]) for each in needs if not importlib.util.find_spec(each)]
    while missing:
        names = ", ".join(sorted({each.name for each in missing}))
        print(f"Installing {names} ...")
        wanted = (f"{each.name}{each.specifier}" for each in missing)
        command = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", *wanted]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"pip could not install {names}:\n{done.stderr}")
        importlib.invalidate_caches()
        missing = [need for each in missing for need in absent_needs(each)]
    if "backward_twice" not in sys.modules:
        folder = tempfile.mkdtemp(prefix="backward_twice_")
        zipfile.ZipFile(io.BytesIO(base64.b64decode(wheel))).extractall(folder)
        sys.path.insert(0, folder)
        # So that `!backward-twice` and `!python -m backward_twice` work too.
        launcher = Path(folder, "backward-twice")
        launcher.write_text(
            f'#!/bin/sh\nexec "{sys.executable}" -m backward_twice "$@"\n', encoding="utf-8"
        )
        launcher.chmod(0o755)
        for name in ("PATH", "PYTHONPATH"):
            os.environ[name] = os.pathsep.join(filter(None, [folder, os.environ.get(name)]))
    importlib.invalidate_caches()

    import torch

    import backward_twice

    device = backward_twice.device()
    if device.type == "cuda":
        print(f"Ready: torch {torch.__version__} on {torch.cuda.get_device_name(device)}.")
    else:
        print(f"Ready: torch {torch.__version__} on the {device.type.upper()}, which is enough.")
        print("For a GPU in Colab: Runtime > Change runtime type, then run all cells again.")
