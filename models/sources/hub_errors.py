"""What can go wrong with the hub, in one line that says what to do."""

from huggingface_hub import constants, errors
from huggingface_hub.utils import httpx

HUB_FAULTS = httpx.HTTPError, OSError, RuntimeError, errors.HFValidationError, errors.XetDownloadError


def explain(error: Exception, repo: str, revision: str | None) -> str:
    log_in = "set HF_TOKEN or run `hf auth login`"
    if isinstance(error, errors.HFValidationError):
        return f"{repo!r} is neither an existing folder nor a hub id of the form owner/name; check the spelling"
    if isinstance(error, errors.GatedRepoError):
        return f"{repo} is gated; ask for access at {constants.ENDPOINT}/{repo}, then {log_in}"
    if isinstance(error, errors.RepositoryNotFoundError):
        return f"{repo} is neither a folder nor a model on the hub; check the spelling, or if it is private, {log_in}"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repo} has no revision {revision!r}; give one of its branches, tags or commits"
    repo += f" at revision {revision!r}" if revision else ""
    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ else error
    if isinstance(cause, errors.OfflineModeIsEnabled):
        return f"{repo} is not a folder or wholly in the cache, and HF_HUB_OFFLINE is set; unset it to download"
    if isinstance(cause, errors.HfHubHTTPError):
        status = cause.response.status_code
        way_out = "try again later" if status == 429 or status >= 500 else f"check the name and your access ({log_in})"
        return f"the hub answered {status} for {repo}; {way_out}"
    why = reason(cause)
    if isinstance(cause, httpx.HTTPError):
        return (
            f"{repo} is not a folder or wholly in the cache, and {constants.ENDPOINT} cannot be reached ({why}); "
            "check the network"
        )
    return f"downloading {repo} failed ({why}); check the network and {constants.HF_HUB_CACHE} (HF_HOME moves it)"


def reason(error: BaseException) -> str:
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set"
    return " ".join(str(error).split())[:160] or type(error).__name__


def is_unreachable(error: BaseException) -> bool:
    return isinstance(error, errors.OfflineModeIsEnabled | httpx.TransportError)
