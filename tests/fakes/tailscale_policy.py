"""A tailnet's policy file: HuJSON text, its ETag and its `tagOwners`."""

from __future__ import annotations

import hashlib
import json
import re
from dataclasses import dataclass
from typing import Any

DEFAULT = """\
// Example/default ACLs for unrestricted connections.
{
\t"acls": [{"action": "accept", "src": ["*"], "dst": ["*:*"]}],
}
"""

# Where the tests start: someone's own file, with the tag of keywell's credential in it.
INITIAL = """\
// The tailnet policy. These comments belong to its owner.
{
\t"tagOwners": {
\t\t// keywell's credential carries this tag.
\t\t"tag:keywell": ["autogroup:admin"],
\t},

\t/* Everyone may reach everything. */
\t"acls": [
\t\t{"action": "accept", "src": ["*"], "dst": ["*:*"]}, // for now
\t],
}
"""

_SECTIONS = {
    *("acls", "attrconfig", "autoapprovers", "derpmap", "disableipv4", "grants", "groups"),
    *("hosts", "ipsets", "nodeattrs", "postures", "randomizeclientport", "ssh", "sshtests"),
    *("tagowners", "tests"),
}
_STRING = r'("(?:[^"\\\n]|\\.)*")'
_COMMENT = re.compile(_STRING + r"|//[^\n]*|/\*.*?\*/", re.DOTALL)
_TRAILING_COMMA = re.compile(_STRING + r"|(?<![\[{,]),(?=\s*[}\]])")
_TAG = re.compile(r"tag:[A-Za-z][A-Za-z0-9-]*")


@dataclass(frozen=True)
class Policy:
    text: str
    value: dict[str, Any]

    @classmethod
    def parse(cls, text: str) -> Policy:
        """Raises ValueError for a file that Tailscale would refuse."""
        plain = _COMMENT.sub(lambda found: found[1] or " ", text)
        plain = _TRAILING_COMMA.sub(lambda found: found[1] or "", plain)
        value = json.loads(plain, object_pairs_hook=_without_duplicates)
        if not isinstance(value, dict):
            raise ValueError("the policy must be an object")
        for section in value:
            if section.lower() not in _SECTIONS:
                raise ValueError(f'unknown field "{section}"')
        policy = cls(text, value)
        policy._check_tags()
        return policy

    @property
    def etag(self) -> str:
        return f'"{hashlib.sha256(self.text.encode()).hexdigest()}"'

    @property
    def tag_owners(self) -> dict[str, list[str]]:
        return next((v for name, v in self.value.items() if name.lower() == "tagowners"), {})

    def _check_tags(self) -> None:
        if not isinstance(self.tag_owners, dict):
            raise ValueError("tagOwners must be an object")
        for tag, owners in self.tag_owners.items():
            if not _TAG.fullmatch(tag):
                raise ValueError(f'tagOwners["{tag}"]: invalid tag name')
            if not isinstance(owners, list) or not all(isinstance(o, str) for o in owners):
                raise ValueError(f'tagOwners["{tag}"]: owners must be a list of strings')
            for owner in owners:
                if owner.startswith("tag:") and owner not in self.tag_owners:
                    raise ValueError(f'tagOwners["{tag}"]: tag not found: "{owner}"')


def _without_duplicates(members: list[tuple[str, Any]]) -> dict[str, Any]:
    if len({name.lower() for name, _ in members}) != len(members):
        raise ValueError("duplicate name in an object")
    return dict(members)
