"""Strew inside PyTorch."""

from strew.torch.exporting import export
from strew.torch.translation import translation_table

__all__ = ["export", "translation_table"]
