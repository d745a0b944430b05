"""An agent behind HTTP: its runs, and the protocols that front ends speak."""

from treadle.lazy import extra

with extra("serve"):
    from treadle.serve.app import create_app

__all__ = ["create_app"]
