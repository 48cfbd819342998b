"""Tells a file from what a failed download leaves in its place."""

from pathlib import Path

from strew.errors import ModelError

_HEAD_BYTES = 64


def check_content(data: bytes, subject: object) -> None:
    head = data[:_HEAD_BYTES].lstrip().lower()
    if head.startswith(b"version https://git-lfs"):
        raise ModelError(f"{subject} is a Git LFS pointer: run `git lfs pull`")
    if head.startswith((b"<!doctype html", b"<html>", b"<html ")):
        raise ModelError(f"{subject} is a web page: download the file itself")


def check_file(path: Path) -> None:
    with path.open("rb") as stream:
        check_content(stream.read(_HEAD_BYTES), path)
