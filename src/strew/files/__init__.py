"""Writes a file so that it is either complete or not there, and harms no other file."""

from strew.files.companions import replacing_with_companions
from strew.files.replacement import replacing

__all__ = ["replacing", "replacing_with_companions"]
