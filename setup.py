from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithStartupHook(build_py):
    """Adds the two top-level files that ``aeppl_sigma/backend/startup.py`` describes."""

    def run(self):
        super().run()
        editable = self.editable_mode and self.get_finalized_command("install").install_lib
        root, name = Path(editable or self.build_lib), "_aeppl_sigma_startup"
        self.copy_file("aeppl_sigma/backend/startup.py", str(root / f"{name}.py"))
        (root / "aeppl_sigma.pth").write_text(f"import {name}; {name}.install()\n")


setup(cmdclass={"build_py": BuildWithStartupHook})
