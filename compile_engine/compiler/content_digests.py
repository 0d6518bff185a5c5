"""Names a version of some files by its content, so that a copy in another place, or on another machine, is the same."""

import hashlib
import pickle
from concurrent.futures import ThreadPoolExecutor

from compile_engine.cache.eviction import LABEL
from compile_engine.cache.store import Cache, digest
from compile_engine.console import stage
from compile_engine.errors import CompileEngineError
from compile_engine.hf.files.versions import FileStamp, FileVersions
from compile_engine.hf.pinned_model import PinnedModel

_KIND = "hashes"
_FILE = "hashes.pickle"
_QUICK_BYTES = 64 << 20  # fewer are hashed each time
_THREADS = 8


def content_digest(files: FileVersions, with_code: bool = False) -> str:
    """Hashes the files' bytes and their names within the folder. Python files count only `with_code`.

    Batch outputs hold this hash, so the way in which it is made must not change.
    """
    if files.commit:
        return digest([files.commit, files.name.partition(":")[2].lower()])  # and which GGUF file of the commit
    hashes = _hashes(files)
    if not files.is_folder:
        return digest([hashes[stamp] for _, stamp in sorted(files.stamps.items())])
    counted = sorted(name for name in files.stamps if with_code or not name.endswith(".py"))
    return digest([(name, hashes[files.stamps[name]]) for name in counted])


def model_digests(pinned: PinnedModel, with_code: bool) -> dict[str, str]:
    """Returns the content digest of the model, and of any separate tokenizer and template."""
    return {part: content_digest(files, with_code) for part, files in pinned.parts.items()}


def _hashes(files: FileVersions) -> dict[FileStamp, str]:
    """Large files are hashed once: the cache keeps the results under their stamps."""
    cache = Cache()
    is_large = sum(stamp.size for stamp in files.stamps.values()) > _QUICK_BYTES
    if not is_large:
        return _hash_all(files, set(files.stamps.values()))
    entry = cache.read(_KIND, files.location)
    known: dict[FileStamp, str] = pickle.loads(entry[_FILE]) if entry else {}
    hashes = {stamp: known[stamp] for stamp in files.stamps.values() if stamp in known}
    if missing := set(files.stamps.values()) - hashes.keys():
        with stage("Hashing the weights"):
            hashes |= _hash_all(files, missing)
        if cache.is_writable:
            label = files.name.encode(errors="replace")
            cache.write(_KIND, files.location, {_FILE: pickle.dumps(hashes), LABEL: label})
    return hashes


def _hash_all(files: FileVersions, stamps: set[FileStamp]) -> dict[FileStamp, str]:
    pool = ThreadPoolExecutor(_THREADS)
    try:
        return dict(zip(stamps, pool.map(_hash, stamps), strict=True))
    except OSError as error:
        raise CompileEngineError(f"Cannot read the files of {files.name}: {error.strerror}.") from None
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        files.check_unchanged()


def _hash(stamp: FileStamp) -> str:
    with open(stamp.path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
