import pytest


@pytest.fixture(scope="session")
def servers(loop, tmp_path_factory, model_dir, model):
    from tests.support.servers import Servers

    servers = Servers(loop, tmp_path_factory, model_dir, model)
    yield servers
    servers.close()
