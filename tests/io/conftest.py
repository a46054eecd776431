import pytest


@pytest.fixture
def write(tmp_path):
    def write(content):
        path = tmp_path / "model.uai"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write
