import pytest

from localray.job_submission import JobSubmissionClient


@pytest.fixture
def client(runtime):
    return JobSubmissionClient()
