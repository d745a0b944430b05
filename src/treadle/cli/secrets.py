"""Finding the keys and passwords in a flag's value, which must be neither stored nor shown."""

import os
import re

from treadle.runtime.keys import child_environment

MASK = "[secret]"

_NAME = r"(?:key|token|secret|password|passwd|credentials?|authorization)"
_VALUE = r"""("[^"$]+"|'[^']+'|(?!\$)[^\s&"']+)"""
_SECRETS = [
    r"(://[^/\s:@]*:)[^/\s]+(?=@)",
    r"(https?://)[^/\s:@]+(?=@)",
    r"(https?://\S*?[/=])(?=[\w-]*\d)[\w-]{20,}",  # Some services put the key in the path.
    rf"(\bBearer |: ?Basic ){_VALUE}",
    rf"({_NAME}=|-{_NAME}: ?|Authorization: ?|\s--?[\w-]*{_NAME}\s+){_VALUE}",
]


def masked(text: str) -> str:
    for name in os.environ.keys() - child_environment().keys() - {"TREADLE_JOURNAL"}:
        if len(value := os.environ[name]) >= 12 and not value.startswith("/"):
            text = text.replace(value, MASK)
    for pattern in _SECRETS:
        text = re.sub(pattern, rf"\1{MASK}", text, flags=re.I)
    return text
