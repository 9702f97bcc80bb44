"""The fsspec clients of remote stores, and ranged reads that go straight to where a file lies."""

import os
from functools import cache
from typing import Any
from urllib.parse import unquote, urlsplit

from sharding.retries import reply_of

HTTP = ("http", "https")
S3 = ("s3", "s3a")
_TIMEOUT = 60  # seconds for which a connection may stay silent
_redirects: dict[str, str] = {}
"""Where files on another host lie. The Hugging Face Hub limits the requests to itself, and not to there."""


@cache
def client(protocol: str, root: str, user: str, process: int) -> Any:
    """One for each store and process, since connections do not survive a fork."""
    import fsspec

    options: dict[str, Any] = {"skip_instance_cache": True, "use_listings_cache": False}
    if protocol in S3:
        options |= _s3_credentials(user)
    elif protocol in HTTP:
        import aiohttp

        trace = aiohttp.TraceConfig()
        trace.on_request_end.append(_note_redirect)
        timeout = aiohttp.ClientTimeout(sock_connect=_TIMEOUT, sock_read=_TIMEOUT)
        session = {"timeout": timeout, "trust_env": True, "trace_configs": [trace]}
        # fsspec's retries would multiply ours, and log the URL with its credentials.
        options |= {"encoded": True, "client_kwargs": session, "retries": 0}
    return fsspec.url_to_fs(root, **options)[0]


def read_range(store: Any, url: str, start: int, stop: int) -> bytes:
    def from_target(target: str) -> bytes:
        return client("https", "https://", "", os.getpid()).cat_file(target, start=start, end=stop)

    name = _name(url)
    if target := _redirects.get(name):
        try:
            return from_target(target)
        except Exception as error:
            _redirects.pop(name, None)  # The link has expired, or its host is away.
            if not isinstance(error, FileNotFoundError) and reply_of(error)[0] not in (400, 401, 403, 410):
                raise
    if url.startswith("hf://") and name not in _redirects:
        target = _redirects[name] = _locate_on_hub(store, url)
        if target:
            return from_target(target)
    return store.cat_file(url, start=start, end=stop)


def _name(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}?{parts.query}"


async def _note_redirect(_session: Any, _context: Any, request: Any) -> None:
    reply = request.response
    if reply.history and reply.status == 206 and reply.url.origin() != reply.history[0].url.origin():
        _redirects[_name(str(reply.history[0].url))] = str(reply.url)


def _locate_on_hub(store: Any, url: str) -> str:
    """Empty for a small file, which the Hub serves itself."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    file = store.resolve_path(url)
    source = hf_hub_url(file.repo_id, file.path_in_repo, repo_type=file.repo_type, revision=file.revision)
    target = get_hf_file_metadata(source).location
    return target if urlsplit(target).netloc != urlsplit(source).netloc else ""


def _s3_credentials(user: str) -> dict[str, Any]:
    # Otherwise botocore asks a link-local address for credentials, which nobody gave us.
    no_role = os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true").lower() == "true"
    if user:
        key, _, secret = user.partition(":")
        return {"key": unquote(key), "secret": unquote(secret)}
    import botocore.session

    # Without any, unsigned requests still read a public bucket.
    return {"anon": no_role and botocore.session.get_session().get_credentials() is None}
