import pytest

from tests.support.api import serve_api
from tests.support.browser import launch, visit


@pytest.fixture(scope="module")  # Playwright's event loop must be gone before other tests run.
def browser():
    with launch() as browser:
        yield browser


@pytest.fixture(scope="package")
def api(pack_dir, tmp_path_factory):
    flags = "--local", pack_dir, "--local", f"second={pack_dir}", "--ctx", 80
    with serve_api(tmp_path_factory.mktemp("api"), *flags) as api:
        yield api


@pytest.fixture
def page(browser, api):
    with visit(browser, api.url, permissions=["clipboard-read", "clipboard-write"]) as page:
        yield page
