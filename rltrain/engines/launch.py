"""Makes the server that a spec asks for. It runs in the server's own process."""

import os

from rltrain.engines.server import EngineServer, ServerSpec


def make_server(spec: ServerSpec) -> EngineServer:
    if spec.kind == "torch":
        from rltrain.engines.torch_server import TorchServer

        return TorchServer(spec)
    from rltrain.engines.vllm.arguments import environment

    os.environ.update(environment(spec))
    from rltrain.engines.vllm.server import VllmServer

    return VllmServer(spec)
