import pytest

from ranktide.workers.standby.pool import SWITCH_VARIABLE


@pytest.fixture(scope="module", autouse=True)
def no_standbys():
    """Each new task would start one more import of torch, which only a restart repays."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(SWITCH_VARIABLE, "0")
        yield
