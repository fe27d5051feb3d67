import importlib

from model_modifier_runtime import cli
from model_modifier_runtime.errors import RefusalError


def main() -> None:
    try:
        server = importlib.import_module("model_modifier_runtime.serve.server")
    except ModuleNotFoundError as error:
        raise RefusalError(f"The server needs {error.name}. Install this package with its extra `serve`.") from error
    server.main()


if __name__ == "__main__":
    cli.run(main)
