"""What huggingface_hub has no public function for: one bare request, and a Xet transfer into a file of our choice.

Run on huggingface_hub 0.34, 1.33 and 2.8, with hf_xet 1.8.
"""

import contextlib
import importlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

# Small, since requests yields nothing until a chunk is full, and loses the rest of one when the connection is cut.
_REQUESTS_CHUNK_BYTES = 65_536


@contextlib.contextmanager
def send(method: str, url: str, headers: Mapping[str, str], timeout: float) -> Iterator[tuple[Any, Iterator[bytes]]]:
    """A response and its body, from huggingface_hub's session. A redirect is not followed."""
    from huggingface_hub import get_session

    session: Any = get_session()
    if callable(session.stream):  # httpx, from 1.0; requests has a flag of that name
        with session.stream(method, url, headers=headers, timeout=timeout, follow_redirects=False) as response:
            yield response, response.iter_bytes()
        return

    def keep_our_headers(request: object) -> object:
        """Without an `auth`, requests would put a login from ~/.netrc in place of the token."""
        return request

    auth = keep_our_headers if "authorization" in headers else None
    options = {"headers": headers, "timeout": timeout, "auth": auth, "allow_redirects": False, "stream": True}
    with session.request(method, url, **options) as response:
        yield response, response.iter_content(_REQUESTS_CHUNK_BYTES)


def supports_symlinks(folder: Path) -> bool:
    """Whether huggingface_hub links snapshots to blobs here. It warns once where it cannot."""
    return bool(_module("file_download").are_symlinks_supported(folder))


def xet_file_data(response: object) -> Any:
    """What `xet_download` needs, from the answer to a HEAD; None if the file is not on Xet or the user has it off."""
    from huggingface_hub import constants

    if constants.HF_HUB_DISABLE_XET or not _module("utils._runtime").is_xet_available():
        return None
    return _module("utils._xet").parse_xet_file_data_from_response(response)


def xet_download(
    file_data: object, headers: dict[str, str], size: int, path: Path, report: Callable[[int], None]
) -> None:
    """Fetch a file into `path`, telling `report` how many bytes have been written."""
    from tqdm import tqdm

    class ReportingBar(tqdm):  # type: ignore[type-arg]
        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            report(int(self.n))

    bar = ReportingBar(total=size, disable=True)
    _module("file_download").xet_get(
        incomplete_path=path, xet_file_data=file_data, headers=headers, expected_size=size, _tqdm_bar=bar
    )


def abort_xet_downloads() -> None:
    """End every Xet transfer of this process, as huggingface_hub does when Ctrl-C reaches it."""
    abort_session = getattr(_module("utils._xet"), "abort_xet_session", None)
    if abort_session is not None:
        abort_session()
    # Before it had sessions, huggingface_hub called a function that installs a handler for Ctrl-C of its own.


def _module(name: str) -> ModuleType:
    return importlib.import_module(f"huggingface_hub.{name}")
