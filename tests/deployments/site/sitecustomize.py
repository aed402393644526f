"""NVFlare finds its own address by opening a socket toward a 10.x one. Here it is 127.0.0.1."""

import sys
from importlib.machinery import PathFinder


class _Finder:
    @staticmethod
    def find_spec(name, path, target=None):
        if name != "nvflare.private.fed.authenticator":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def exec_module(module):
            execute(module)
            assert hasattr(module, "_get_client_ip")
            module._get_client_ip = lambda: "127.0.0.1"

        spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, _Finder)
