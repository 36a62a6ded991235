"""A quick start, for a process that is the command's own."""

import gc
import importlib
import os
import stat
from pathlib import Path


def load_library() -> None:
    # Imports make many objects and no garbage. Frozen, they are not searched at exit either.
    gc.disable()
    importlib.import_module("jaxlogit.api.fit")
    importlib.import_module("jaxlogit.data.formulas.learning")
    gc.freeze()
    gc.enable()
    _cache_compilations()


def _cache_compilations() -> None:
    import jax

    if (directory := private_cache()) is not None:
        jax.config.update("jax_compilation_cache_dir", str(directory))
        # By default JAX keeps only what took a second to compile, which nothing here does.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        jax.config.update("jax_persistent_cache_min_entry_size_bytes", -1)


def private_cache() -> Path | None:
    """A directory that only this user can change: whoever writes to the cache can run code."""
    if not hasattr(os, "geteuid"):
        return None
    try:
        base = Path(os.environ.get("XDG_CACHE_HOME", ""))
        base = (base if base.is_absolute() else Path.home() / ".cache").resolve()
        base.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not all(_is_guarded(folder.stat()) for folder in (base, *base.parents)):
            return None
        directory = base / "jaxlogit"
        directory.mkdir(mode=0o700, exist_ok=True)
        found = directory.lstat()
    except (OSError, RuntimeError):  # RuntimeError: there is no home directory
        return None
    is_own = stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid()
    return directory if is_own and found.st_mode & 0o777 == 0o700 else None


def _is_guarded(folder: os.stat_result) -> bool:
    """Whether other users are unable to swap what the folder holds for their own."""
    others = stat.S_IWOTH | (0 if folder.st_gid == os.getegid() else stat.S_IWGRP)
    is_open = folder.st_mode & others and not folder.st_mode & stat.S_ISVTX
    return folder.st_uid in (0, os.geteuid()) and not is_open
