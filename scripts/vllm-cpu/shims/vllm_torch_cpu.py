"""The entry point of a vLLM platform plug-in."""


def platform():
    return "vllm_torch_cpu_platform.TorchCpu"
