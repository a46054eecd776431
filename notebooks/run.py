"""Run the notebooks afresh, and store their outputs."""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

import nbformat
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError

FOLDER = Path(__file__).resolve().parent


def run(path: Path) -> nbformat.NotebookNode:
    """The notebook with new outputs, less the warnings and progress bars of this one run."""
    notebook = nbformat.read(path, as_version=4)
    # With no folders to search, the only kernel is this interpreter.
    manager = AsyncKernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    client = NotebookClient(notebook, manager, timeout=600, record_timing=False)
    client.coalesce_streams = True
    with tempfile.TemporaryDirectory() as scratch:
        if os.name == "posix":
            manager.transport, manager.ip = "ipc", f"{scratch}/kernel"
        client.execute(cwd=scratch, cleanup_kc=True)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    notebook.metadata.pop("widgets", None)
    return notebook


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path, help="by default, every notebook")
    parser.add_argument("--check", action="store_true", help="run them, but write nothing")
    options = parser.parse_args()
    failed = False
    for path in options.paths or sorted(FOLDER.glob("*.ipynb")):
        start = time.perf_counter()
        try:
            notebook = run(path)
        except CellExecutionError as error:
            print(f"{path.name} failed:\n{error}", file=sys.stderr)
            failed = True
            continue
        if not options.check:
            nbformat.write(notebook, path)
        print(f"{path.name}: {time.perf_counter() - start:.0f} s")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
