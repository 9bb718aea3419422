"""Keeping the files that a dry run downloads from the Hub in fitcheck's cache, for later ones.

The client still asks the Hub for a file's version, and sees the user's own cache through the view.
Only its transfer is replaced, so nothing is kept but whole files as the Hub sent them.
"""

from __future__ import annotations

import functools
from types import ModuleType
from typing import TYPE_CHECKING

from .._core import patches, sandbox_settings
from .._core.after_import import after_import
from . import inside

if TYPE_CHECKING:
    from collections.abc import Callable
    from pathlib import Path


def install() -> None:
    """Patch ``huggingface_hub``, now or once it is imported."""
    after_import("huggingface_hub.file_download", _patch)


def _patch(module: ModuleType) -> None:
    transfer: Callable[..., None] = module._download_to_tmp_and_move
    if getattr(transfer, "keeps_files", False):
        return

    @functools.wraps(transfer)
    def keeping(*, destination_path: Path, incomplete_path: Path, **options: object) -> None:
        if not options["etag"] or inside.lasts(destination_path):
            transfer(destination_path=destination_path, incomplete_path=incomplete_path, **options)
            return
        if destination_path.exists() and not options["force_download"]:
            return
        kept = _kept_path(options["url_to_download"], options["etag"])
        with module.WeakFileLock(kept.with_suffix(".lock")):
            for unfinished in kept.parent.glob("*.incomplete"):  # a killed dry run left it
                unfinished.unlink()
            draft = kept.with_suffix(".incomplete")
            transfer(destination_path=kept, incomplete_path=draft, **options)
        destination_path.unlink(missing_ok=True)
        # The supervisor makes this a copy on write, so a test that saves over it changes nothing.
        destination_path.hardlink_to(kept)

    vars(keeping)["keeps_files"] = True
    patches.patch(f"{module.__name__}:_download_to_tmp_and_move", keeping)


def _kept_path(url: object, etag: object) -> Path:
    """Return where one version of a file is kept. A CDN signs its links anew each time."""
    import hashlib
    from pathlib import Path

    version = repr((str(url).partition("?")[0], etag))
    folder = Path(
        sandbox_settings.settings().cache, "hub", hashlib.sha256(version.encode()).hexdigest()
    )
    folder.mkdir(parents=True, exist_ok=True)
    return folder / "file"
