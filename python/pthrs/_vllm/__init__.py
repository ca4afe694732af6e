"""`--load-format pthrs`. Only vLLM imports this, through its entry point."""

# Not inside `register`: vLLM survives a plug-in that fails to import, but not one that raises.
from vllm.model_executor.model_loader import register_model_loader

from .loader import Loader


def register() -> None:
    register_model_loader("pthrs")(Loader)
