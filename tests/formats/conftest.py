import pytest


@pytest.fixture
def write(tmp_path):
    """Saves bytes or text, exactly as given, and returns the path."""

    def write(content, name="data"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return write
