"""mtrl's bundles as a plug-in of verifiers, which finds plug-ins only as top-level packages."""

from mtrl_verifiers.bundles import BundleEnv, BundleTaskset
from mtrl_verifiers.harness import ChatHarness

__all__ = ["BundleEnv", "BundleTaskset", "ChatHarness"]
