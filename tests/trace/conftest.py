import tarfile

import pytest

from fsmkv.trace.format import FORMAT_VERSION
from support.stored_traces import archive_of


@pytest.fixture(scope="session")
def stored(tmp_path_factory):
    """The folder of each format's stored runs, by its version."""
    folders = {}
    for version in range(1, FORMAT_VERSION + 1):
        folders[version] = tmp_path_factory.mktemp(f"format-{version}")
        with tarfile.open(archive_of(version)) as archive:
            archive.extraction_filter = getattr(tarfile, "data_filter", None)  # Python 3.11.4 brought it
            archive.extractall(folders[version])
    return folders


@pytest.fixture
def version_1(stored):
    """A prefill and a decode of the first release, in two files each."""
    return stored[1] / "varied"
