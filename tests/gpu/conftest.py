import pytest
import torch


def pytest_report_collectionfinish(items):
    if any(item.get_closest_marker("gpu") for item in items):
        names = [torch.cuda.get_device_name(n) for n in range(torch.cuda.device_count())]
        return f"GPUs: {', '.join(names) or 'none, so what can run on the CPU runs there'}"
    return []


@pytest.fixture(autouse=True)
def _no_network(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
