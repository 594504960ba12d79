"""CloudFront's viewers, on loopback. The emulator serves a distribution by its Host header."""

from dataclasses import replace
from typing import Any

from fakes.server import Request

# No bucket can have this name.
PATH = "/_cdn"


def at_the_edge(cloudfront: Any, request: Request) -> Request | None:
    """`/_cdn/<bucket>/<key>`, as a request to the newest distribution in front of that bucket."""
    bucket, _, rest = request.target.removeprefix(f"{PATH}/").partition("/")
    listed = cloudfront.list_distributions()["DistributionList"].get("Items", [])
    for distribution in reversed(listed):
        if distribution["Origins"]["Items"][0]["DomainName"].startswith(f"{bucket}.s3."):
            headers = request.headers | {"host": distribution["DomainName"]}
            return replace(request, target=f"/{rest}", headers=headers)
    return None
