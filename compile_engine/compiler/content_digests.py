"""A content digest names a version of some files, and is the same for a copy in another place or on another machine."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor

from compile_engine.cache.eviction import LABEL
from compile_engine.cache.store import Cache, digest
from compile_engine.console import stage
from compile_engine.errors import CompileEngineError
from compile_engine.hf.files.versions import FileStamp, FileVersions
from compile_engine.hf.pinned_model import PinnedModel

# The entry's key has no digest of our source, so that a new release need not hash again. So the
# entry must name none of our classes, which may move.
_KIND = "hashes"
_FILE = "hashes.json"
_QUICK_BYTES = 64 << 20  # files of at most this size together are hashed each time
_THREADS = 8


def content_digest(files: FileVersions, with_code: bool = False) -> str:
    """Hashes the files' bytes and their names within the folder.

    Python files count only `with_code`.

    Batch outputs hold this hash, so the way in which it is made must not change.
    """
    if files.commit:
        gguf_quantization = files.name.partition(":")[2].lower()  # it says which GGUF file of the commit
        return digest([files.commit, gguf_quantization])
    hashes = _hashes(files)
    if not files.is_folder:
        return digest([hashes[stamp] for _, stamp in sorted(files.stamps.items())])
    names = sorted(name for name in files.stamps if with_code or not name.endswith(".py"))
    return digest([(name, hashes[files.stamps[name]]) for name in names])


def model_digests(pinned: PinnedModel, with_code: bool) -> dict[str, str]:
    """Returns the content digest of the model, and of any separate tokenizer and template."""
    return {part: content_digest(files, with_code) for part, files in pinned.parts.items()}


def _hashes(files: FileVersions) -> dict[FileStamp, str]:
    """Returns each file's hash.

    Large files are hashed once: the cache keeps the results under their stamps.
    """
    cache = Cache()
    stamps = set(files.stamps.values())
    total_bytes = sum(stamp.size for stamp in files.stamps.values())
    if total_bytes <= _QUICK_BYTES:
        return _hash_all(files, stamps)

    hashes = {}
    key = [files.location, FileStamp._fields]
    if entry := cache.read(_KIND, key):
        stored_hashes = {FileStamp(*fields): file_hash for fields, file_hash in json.loads(entry[_FILE])}
        hashes = {stamp: stored_hashes[stamp] for stamp in stamps if stamp in stored_hashes}
    if missing := stamps - hashes.keys():
        with stage("Hashing the weights"):
            hashes |= _hash_all(files, missing)
        if cache.is_writable:
            label = files.name.encode(errors="replace")
            cache.write(_KIND, key, {_FILE: json.dumps(list(hashes.items())).encode(), LABEL: label})
    return hashes


def _hash_all(files: FileVersions, stamps: set[FileStamp]) -> dict[FileStamp, str]:
    """Hashes these of the `files`.

    Raises FilesChangedError if any of the `files` has changed by the end.
    """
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
